"""What would make a number wrong is refused, and a right program never is."""

import csv
import json
import os
import re
import shlex
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from evenstep.errors import missing_extra
from evenstep.refusals import CHECKS
from evenstep.tracking.directions import known_mode
from support.files import put
from support.runs import ROOT, checkpoint, column, read_json, summary
from toys.own import Blobs, mlp, node, own
from toys.running import TOY

from evenstep_lab.tasks import Classification

RUN = "hydra.run.dir=run"


class Summed:
    def loss(self, model, batch):
        return cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1])


class MeanLoss:
    def loss(self, model, batch):
        return cross_entropy(model(batch[0]), batch[1]), len(batch[1])


class NoisyMean:
    def loss(self, model, batch):
        outputs = model(batch[0])
        return (outputs - torch.randn_like(outputs)).square().mean(), len(batch[1])


class MeanOfOne:
    def loss(self, model, batch):
        return cross_entropy(model(batch[0]), batch[1]), 1


class Denoising:
    def loss(self, model, batch):
        return (model(batch[0])[:, 0] - torch.randn(len(batch[1]))).square().mean(), len(batch[1])


class MeanExtra(Summed):
    def loss(self, model, batch):
        return *super().loss(model, batch), {"size": batch[0].abs().mean()}


class MeanScore(Summed):
    def evaluate(self, model, batch):
        return {"loss": self.loss(model, batch)[0], "size": float(batch[0].abs().mean())}


class Locked(MeanLoss):
    def __init__(self):
        self.lock = threading.Lock()


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, size=32):
        self.size = size

    def __len__(self):
        return self.size

    def __iter__(self):
        return map(Blobs(self.size).__getitem__, range(self.size))


def blocks():
    layers = [nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)]
    return nn.Sequential(nn.Sequential(*layers), nn.Linear(4, 3))


@pytest.mark.parametrize("data", [Blobs, Stream])
@pytest.mark.parametrize(
    ("task", "name"),
    [
        *[(MeanLoss, "train/loss"), (NoisyMean, "train/loss"), (Locked, "train/loss")],
        *[(MeanOfOne, "train/loss"), (MeanExtra, "train/size"), (MeanScore, "val/size")],
    ],
)
def test_a_mean_is_refused_before_training(refused, data, task, name):
    assert f"returns a mean for {name}" in refused("train", *own(task=task, data=data), RUN)
    assert not Path("run/metrics.jsonl").exists()


def test_a_mean_is_refused_for_a_model_that_comes_a_block_at_a_time(refused, cli):
    sharded = ("parallel=fsdp", "launch.nproc=2", "parallel.min_block_size=10")
    assert "mean" in refused("plan", *own(blocks, MeanLoss), *sharded)
    assert "blocks: 2 Sequential" in cli("plan", *own(blocks, Summed), *sharded).out


def test_the_waiver_that_a_refusal_names_works_and_is_kept(refused, cli):
    waiver = shlex.split(refused("train", *own(task=MeanLoss), RUN).splitlines()[-1])[-1]
    assert re.search(r"accepted +sums", cli("train", *own(task=MeanLoss), RUN, waiver).out)
    cli("resume", "run", "schedule.length=9batches")
    assert read_json("run/plan.json")["accept"] == ["sums"]
    assert "Did you mean sums" in refused("plan", "accept=[sum]")


class Noisy:
    """Sums whose terms are heavy-tailed, of either sign, mostly zero, or weighed at random."""

    def loss(self, model, batch):
        count = len(batch[1])
        losses = cross_entropy(model(batch[0]), batch[1], reduction="none")
        extra = {"signed": torch.randn(count).sum(), "rare": (torch.rand(count) < 0.1).sum()}
        extra["cauchy"] = torch.empty(count).cauchy_().sum()
        return (losses * (2 * torch.randn(count)).exp()).sum(), count, extra

    def evaluate(self, model, batch):
        kept = torch.rand(len(batch[1])) < 0.5
        return {"loss": (torch.rand(len(kept)) * kept).sum(), "weight": kept.sum(), "none": 0.0}


@pytest.mark.parametrize("seed", range(8))
def test_a_noisy_mean_is_refused_whatever_the_seed(refused, seed):
    assert "returns a mean" in refused("plan", *own(task=Denoising), f"seed={seed}")


@pytest.mark.slow
def test_sums_of_noise_are_never_refused(cli):
    cli("plan", "--multirun", *own(task=Noisy), "seed=range(25)")


class LateAccuracy(Summed):
    """Zero for the untrained model, as an accuracy over many classes is."""

    def evaluate(self, model, batch):
        is_trained = not torch.equal(model[0].weight, model.first)
        return {"loss": self.loss(model, batch)[0], "accuracy": 0.9 * is_trained}


def remembering():
    model = mlp()
    model.register_buffer("first", model[0].weight.detach().clone())
    return model


def test_a_mean_that_starts_at_zero_fails_the_first_validation_with_the_step_saved(refused):
    assert "mean for val/accuracy" in refused("train", *own(remembering, LateAccuracy), RUN)
    assert checkpoint("run")["step"] == 4 and not column("run", "val/accuracy")


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.calls = nn.Parameter(torch.ones(())), 0
        self.noise = torch.Generator().manual_seed(1)

    def loss(self, model, batch):
        self.calls += 1
        with torch.no_grad():
            model[0].weight.mul_(0.99)
        outputs = model(batch[0]) * self.scale + torch.rand((), generator=self.noise) * self.calls
        return cross_entropy(outputs, batch[1], reduction="sum"), len(batch[1])


def normalized():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))


def test_the_checks_leave_no_trace(cli):
    cli("train", *own(normalized, Counting), RUN)
    cli("train", *own(normalized, Counting), "accept=[sums]", "hydra.run.dir=unchecked")
    assert summary("run")["weights_hash"] == summary("unchecked")["weights_hash"]
    assert column("run", "val/loss") == column("unchecked", "val/loss")


class Holding(Summed):
    def __init__(self, kind):
        self.held = {
            "parameter": [nn.Parameter(torch.ones(()))],
            "module": nn.PReLU(),
            "frozen": nn.PReLU().requires_grad_(False),
        }[kind]


def test_weights_that_a_plain_task_holds_are_refused_unless_frozen(refused, cli):
    for kind in ("parameter", "module"):
        assert "nn.Module" in refused("plan", *own(task=Holding), f"+task.kind={kind}")
    cli("plan", *own(task=Holding), "+task.kind=frozen")


class Unseeded(Blobs):
    def __getitem__(self, record):
        return torch.from_numpy(np.random.default_rng().normal(size=4)).float(), 0


class UnseededStream(Stream):
    def __iter__(self):
        return map(Unseeded().__getitem__, range(self.size))


@pytest.mark.parametrize("data", [Unseeded, UnseededStream])
def test_records_that_cannot_be_repeated_are_refused(refused, data):
    assert "dataset.train twice" in refused("train", *own(data=data), RUN)
    assert "dataset.val twice" in refused("train", *own(val=node(data)), RUN)


class FromFile:
    def __init__(self, size=32):
        self.size, self.file = size, Path("numbers.bin").open("rb")  # noqa: SIM115
        self.descriptor = os.open("numbers.bin", os.O_RDONLY)

    def __len__(self):
        return self.size

    def __getitem__(self, record):
        self.file.seek(record * 16384)
        os.lseek(self.descriptor, record * 16384, os.SEEK_SET)
        os.sched_yield()
        read = [self.file.read(1)[0], os.read(self.descriptor, 1)[0]]
        return torch.tensor([*read, record, 0.0]) / 32, 0


class Verifying(Summed):
    def loss(self, model, batch):
        wrong = (batch[0][:, :2] != batch[0][:, 2:3]).sum()
        return *super().loss(model, batch), {"wrong": wrong}


def test_workers_do_not_share_the_position_of_an_open_file(cli):
    put("numbers.bin", b"".join(bytes([n]) * 16384 for n in range(32)))
    workers = ("loader.workers=3", "schedule.length=300batches", "schedule.validate_every=never")
    cli("train", *own(task=Verifying, data=FromFile), *workers, RUN)
    assert set(column("run", "train/wrong")) == {0}


class Stored(Blobs):
    def __getitem__(self, record):
        return super().__getitem__(record)[0] * float(Path("scale").read_text()), 0


class StoredStream(Stream):
    def __iter__(self):
        return map(Stored().__getitem__, range(self.size))


@pytest.mark.parametrize("data", [Stored, StoredStream])
def test_changed_data_of_the_users_own_is_noticed(cli, refused, data):
    put("scale", "1")
    cli("train", *own(data=data), RUN)
    assert "finished already" in cli("train", *own(data=data), RUN).out
    put("scale", "2")
    assert "data has changed" in refused("train", *own(data=data), RUN)
    assert "sampled items" in refused("resume", "run", "schedule.length=9batches")
    cli("resume", "run", "schedule.length=9batches", "accept=[records]")


class WithFacts(Blobs):
    def __init__(self, size=32):
        super().__init__(size)
        self.sizes, self.names = np.array([4, 3]), {0: "a", 1: ("b",)}


def from_facts(sizes, names):
    assert names == {0: "a", 1: ["b"]}
    return nn.Linear(*sizes)


def test_a_fact_may_be_a_list_or_a_dict(cli):
    facts = ("+model.sizes=${data:sizes}", "+model.names=${data:names}")
    for expected in ("Finished", "finished already"):
        assert expected in cli("train", *own(from_facts, data=WithFacts), *facts, RUN).out
    cli("eval", "run")


def drawn_projection():
    class Projected(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs @ self.projection)

    model = Projected(4, 3)
    model.register_buffer("projection", torch.randn(4, 4), persistent=False)
    return model


def test_an_export_that_would_be_another_model_is_refused(cli, refused):
    cli("train", *own(drawn_projection), RUN)
    assert "persistent buffer" in refused("export", "run", "--out=out")
    assert not Path("out").exists()
    cli("export", "run", "--out=out", "accept=[export]")


class Leaky(nn.Module):
    def __init__(self, width=3):
        super().__init__()
        self.embedding, self.mix = nn.Embedding(257, 8), nn.Conv1d(8, 257, width)

    def forward(self, tokens):
        hidden = self.embedding(tokens).transpose(1, 2)
        return self.mix(nn.functional.pad(hidden, (self.mix.kernel_size[0] - 1, 0)))


class NextLabel:
    def loss(self, model, batch):
        labels = batch["labels"][:, 1:]
        loss = cross_entropy(model(batch["input_ids"][:, :-1]), labels, reduction="sum")
        return loss, (labels >= 0).sum()


def test_a_model_that_lets_packed_documents_leak_is_refused(cli, refused):
    rows = node("evenstep.sources.tokens", tokenizer="bytes", context=32, packing="documents")
    rows["documents"] = [f"document {n} of some" for n in range(16)]
    packed = own(Leaky, NextLabel, train=rows, val=None)
    assert "dataset.packing=stream" in refused("plan", *packed)
    cli("plan", *packed, "+model.width=1")


class Scored(Summed):
    def evaluate(self, model, batch):
        loss = self.loss(model, batch)[0]
        return {"cross_entropy": loss, "wobble": loss}


class Renamed(Classification):
    best_metric = "val/wobble"


def test_a_direction_is_known_or_asked_for(cli, refused):
    assert "best.mode=min" in refused("plan", *own(task=Scored), "best.metric=val/wobble")
    assert "best.mode=min" in refused("plan", *own(task=Renamed))
    cli("train", *own(task=Scored), "best.metric=val/cross_entropy", RUN)
    assert summary("run")["best"]["val/cross_entropy"] == min(column("run", "val/cross_entropy"))
    in_a_file = own(top={"best": {"metric": "val/accuracy", "mode": "max"}})
    assert "the lowest val/loss" in cli("plan", *in_a_file, "best.metric=val/loss").out


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ("min", "loss ema/ece kl_div lpips dice_loss top1_error error_rate bits_per_token hd95"),
        ("max", "accuracy top5 acc@1 recall_at_1 macro_f1 f1_macro map_50 miou exact_match"),
        (None, "lr grad_norm data_wait neg_loss loss_scale score entropy accuracy_gap"),
    ],
)
def test_only_names_that_leave_no_doubt_have_a_direction(mode, names):
    assert {name: known_mode(f"val/{name}") for name in names.split()} == dict.fromkeys(
        names.split(), mode
    )


def test_a_best_metric_that_is_not_reported_fails_and_a_resume_corrects_it(cli, refused):
    assert "reports only val/cross_entropy" in refused("train", *own(task=Scored), RUN)
    assert checkpoint("run")["step"] == 4
    cli("resume", "run", "best.metric=val/cross_entropy")
    assert len(column("run", "val/cross_entropy")) == 2 and Path("run/checkpoints/best.pt").exists()


class Flat:
    def after_validation(self, context, metrics):
        context.log({"val/flat": max(context.step - 4, 0)})


def test_validations_during_the_warm_up_use_up_no_patience(cli):
    keys = ("lr=plateau", "lr.warmup=4batches", "lr.patience=1", "schedule.validate_every=1batch")
    flat = own(
        top={"callbacks": {"flat": node(Flat)}, "best": {"metric": "val/flat", "mode": "max"}}
    )
    cli("train", *flat, *keys, "optimizer.lr=0.4", "schedule.log_every=1batch", RUN)
    assert column("run", "lr") == pytest.approx([0.1, 0.2, 0.3, *[0.4] * 5])


def test_a_decay_in_records_is_that_long_under_a_ramp(cli):
    keys = ("lr=wsd", "lr.warmup=null", "lr.decay=16records", "schedule.length=80records")
    ramp = ("batch_ramp=[{until:16records,batch_size:2}]", "schedule.log_every=1batch")
    assert "decays from step 15" in cli("train", *own(), *keys, *ramp, "optimizer.lr=0.1", RUN).out
    assert column("run", "lr") == pytest.approx([0.1] * 15 + [0.05])


@pytest.mark.parametrize(("curve", "counts"), [("cosine", ["1", "1"]), ("constant", ["2"])])
def test_a_lengthened_run_is_averaged_only_if_its_rates_were_the_same(cli, curve, counts):
    cli("train", *own(), f"lr={curve}", "hydra.run.dir=runs/whole")
    cli(
        "train", *own(), f"lr={curve}", "seed=1", "schedule.length=4batches", "hydra.run.dir=runs/a"
    )
    cli("resume", "runs/a", f"schedule.length={read_json('runs/whole/plan.json')['length']}")
    cli("report", "runs")
    rows = csv.DictReader(Path("runs/summary.csv").read_text().splitlines())
    assert [row["runs"] for row in rows if row["metric"] == "val/loss"] == counts


def test_a_reports_best_is_a_score_that_a_checkpoint_has(cli):
    worse = ("+optimizer.maximize=true", "schedule.validate_first=true")
    cli("train", *own(), *worse, RUN)
    cli("report", "run")
    (row,) = csv.DictReader(Path("run/report.csv").read_text().splitlines())
    scored = json.loads(cli("eval", "run", "--json").out)["val/loss"]
    assert column("run", "val/loss")[0] < float(row["best val/loss"]) == pytest.approx(scored)


def test_the_advice_to_install_an_extra_needs_no_project_folder():
    words = shlex.split(str(missing_extra("model=timm", "timm")).partition("Run: ")[2])
    assert words[:4] == [sys.executable, "-m", "pip", "install"] and words[4].startswith("timm")
    pytest.importorskip("timm")
    subprocess.run([*words, "--dry-run", "--no-index", "--quiet"], check=True)


def test_the_manual_lists_every_check():
    listed = re.findall(r"(?m)^\| `(\w+)` \|", (ROOT / "docs/checks.md").read_text())
    assert sorted(listed) == sorted(CHECKS)


def test_records_that_are_mined_within_a_micro_batch_need_its_size_on_several_ranks(refused):
    within = "task._target_=evenstep_lab.tasks.MetricLearning"
    assert "micro_batch_size=4" in refused(
        "plan", *TOY, "task=metric_learning", within, "launch.nproc=2"
    )
