"""The jobs of a sweep train their common steps once, and each still equals its run alone."""

import json
import signal
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import IterableDataset

from evenstep.training.unsaved_state import UnsavedState
from support.runs import assert_same_run, checkpoint, read_json, summary
from toys.own import node, own
from toys.running import EVENSTEP, Process

WSD = ("lr=wsd", "lr.warmup=2batches", "schedule.validate_every=3batches")


class Plain:
    def loss(self, model, batch):
        return functional.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1])

    def evaluate(self, model, batch):
        return {"loss": self.loss(model, batch)[0]}

    best_metric = "val/loss"


def noisy():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))


class Texts:
    def after_step(self, context):
        if context.every("4batches"):
            context.log_text("note", str(context.model[0].bias.tolist()))


class Decays:
    """Each kind makes the weights depend on something that another job's checkpoint lacks."""

    def __init__(self, kind):
        self.kind, self.count = kind, 1

    def on_start(self, context):
        if self.kind == "hooks":
            mean = torch.zeros(8)
            context.model[1].bias.register_hook(lambda gradient: mean.lerp_(gradient, 0.1).clone())

    def after_step(self, context):
        if self.kind == "counts":
            self.count += 1
        share = context.progress if self.kind == "progress" else 1 / self.count
        if self.kind != "percent" or context.every("50%"):
            context.model[0].weight.data.mul_(1 - share / 10)


class Rows:
    def start(self, run):
        self.path = run.folder.path / "logged.jsonl"

    def log(self, row):
        with self.path.open("a") as file:
            print(json.dumps(row), file=file)


def compare_with_runs_alone(cli, overrides, count):
    folders = [path.parent for path in Path("sweep").glob("*/run.json")]
    assert len(folders) == count
    for job in folders:
        alone = Path("alone", job.name)
        varied = read_json(job / "run.json")["name"].split()
        cli("train", *overrides, *varied, f"hydra.run.dir={alone}")
        assert_same_run(job, alone)
        assert summary(job)["weights_hash"] == summary(alone)["weights_hash"]
        assert (job / "losses.bin").read_bytes() == (alone / "losses.bin").read_bytes()
        for pattern in ("checkpoints/best.pt", "checkpoints/kept*", "media/*/*"):
            names = {path.relative_to(alone) for path in alone.glob(pattern)}
            assert names == {path.relative_to(job) for path in job.glob(pattern)}
            for name in names:
                if name.suffix == ".pt":
                    ours, theirs = (checkpoint(run, name.stem)["model"] for run in (job, alone))
                    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
                else:
                    assert (job / name).read_bytes() == (alone / name).read_bytes()
        assert not list(job.glob("checkpoints/shared*"))
    return folders


def lengths(*steps):
    return f"schedule.length={','.join(f'{count}batches' for count in steps)}"


@pytest.mark.slow
def test_eight_lengths_share_their_stable_phase_and_each_equals_its_run_alone(cli):
    more = {"callbacks": {"texts": node(Texts)}, "logger": {"rows": node(Rows)}}
    overrides = *own(noisy, Plain, top=more), *WSD, "checkpoint.keep_every=7batches"
    overrides += "optimizer.lr=0.5", "schedule.log_every=2batches"
    sweep = lengths(80, *range(10, 80, 10)), "launch.slots=2", "hydra.sweep.dir=sweep"
    printed = cli("train", "-m", *overrides, *sweep).out
    # A cooldown's first step is still at the peak: the job of 10 hands over after step 9.
    saved = sum(length * 4 // 5 + 1 for length in range(10, 80, 10))
    assert f"saved {saved} of 360 steps" in printed and 360 / (360 - saved) > 2.6
    jobs = compare_with_runs_alone(cli, overrides, 8)
    for job in jobs:
        assert (job / "logged.jsonl").read_text() == (job / "metrics.jsonl").read_text()
    longest = max(jobs, key=lambda job: summary(job)["step"])
    assert summary(longest)["best"]["step"] < read_json(longest / "run.json")["shared"]["step"]
    cli("replay", longest)


@pytest.mark.slow
def test_a_sweep_that_is_killed_goes_on_sharing(cli):
    overrides = *own(noisy, Plain), *WSD, "schedule.validate_every=20batches"
    sweep = "train", "-m", *overrides, lengths(100, 400, 500), "hydra.sweep.dir=sweep"
    process = Process(*EVENSTEP, *sweep)
    process.wait_until(lambda: list(Path("sweep").glob("*400b*/checkpoints/step-*.pt")))
    process.popen.send_signal(signal.SIGKILL)
    process.finish(-signal.SIGKILL)
    assert not list(Path("sweep").glob("*500b*/run.json"))
    assert f"saved {81 + 321} of 1,000 steps" in cli(*sweep).out
    compare_with_runs_alone(cli, overrides, 3)


@pytest.mark.slow
def test_what_is_in_doubt_is_not_shared_and_the_sweep_says_why(cli):
    callbacks = {"callbacks": {"decays": node(Decays, kind="progress")}}
    overrides = *own(noisy, Plain, top=callbacks), *WSD
    sweep = lengths(10, 20), "callbacks.decays.kind=progress,counts,percent,hooks", "launch.slots=2"
    printed = cli("train", "-m", *overrides, *sweep, "hydra.sweep.dir=sweep").out
    assert "reads the run's length" in printed and "Decays.count changes" in printed
    assert "Sharing saved" not in printed
    compare_with_runs_alone(cli, overrides, 8)


@pytest.mark.slow
def test_the_default_experiment_shares_unless_its_warm_up_is_in_percent(cli):
    overrides = "lr=wsd", "lr.warmup=2batches,50%", lengths(5, 10), "dataset.val_fraction=0.01"
    printed = cli("train", "-m", *overrides, "hydra.sweep.dir=sweep").out
    assert "lr.warmup=50% is another number of steps" in printed
    assert "Sharing saved 4 of 30 steps" in printed


def test_a_generator_or_a_tensor_that_moves_is_state_and_one_that_rests_is_not():
    module = nn.Sequential(Drawing(), nn.Dropout(0.1))
    state = UnsavedState([module], ignored=Plain)
    module(torch.ones(2)).sum().backward()
    module[0].context = Plain()
    assert state.first_changed() is None
    module[0].weight.average = torch.ones(2)
    assert state.first_changed() == "Parameter.average"
    module[1].p = 0.2
    assert state.first_changed() == "Dropout.p"
    module[0].mask += 1
    assert state.first_changed() == "Drawing.mask"
    torch.rand(1, generator=module[0].generator)
    assert state.first_changed() == "Drawing.generator"


class Noise(IterableDataset):
    def __init__(self, size):
        self.size, self.generator = size, torch.Generator()

    def __len__(self):
        return self.size

    def __iter__(self):
        return ((torch.randn(4, generator=self.generator), n % 3) for n in range(self.size))


@pytest.mark.slow
def test_an_iterable_that_differs_in_each_pass_is_neither_shared_nor_resumed(cli, refused):
    overrides = *own(noisy, Plain, Noise, val=None), *WSD
    assert (
        "keeps state"
        in cli("train", "-m", *overrides, lengths(10, 20), "hydra.sweep.dir=sweep").out
    )
    job = compare_with_runs_alone(cli, overrides, 2)[0]
    assert "other records in each pass" in refused("resume", job, lengths(30))


class Drawing(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.generator, self.table = torch.Generator(), {"a": torch.ones(3)}
        self.register_buffer("mask", torch.ones(2), persistent=False)


def test_checkpoints_at_the_multiples_of_keep_every_are_kept_for_good(cli, refused):
    overrides = *own(), "checkpoint.keep=1", "hydra.run.dir=run"
    assert "checkpoint.keep_every=3" in refused("train", *overrides, "checkpoint.keep_every=3")
    cli("train", *overrides, "checkpoint.keep_every=3batches")
    cli("resume", "run", "schedule.length=12batches", "checkpoint.keep_every=null")
    kept = {path.name for path in Path("run/checkpoints").glob("kept*")}
    assert kept == {"kept-step-3.pt", "kept-step-6.pt"}
    cli("train", *own(), "schedule.length=6batches", "hydra.run.dir=six")
    ours, theirs = checkpoint("run", "kept-step-6")["model"], checkpoint("six")["model"]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
