"""An interrupted run is the same run."""

import math
import resource
import subprocess
from pathlib import Path

import pytest
import torch

from support.runs import (
    assert_same_run,
    checkpoint,
    column,
    contents,
    read_json,
    rows,
    summary,
    weights,
)
from toys.running import TOY, records

FULL = (*TOY, "model.noisy=true", "ema_decay=0.9", "schedule.log_every=3batches", "precision=fp16")


@pytest.fixture
def stop_at(cli, monkeypatch):
    def run(step, *arguments, status=75):
        with monkeypatch.context() as patch:
            patch.setenv("TOY_TROUBLE", f"SIGTERM {step} 0")
            return cli(*arguments, status=status)

    return run


@pytest.mark.parametrize(
    "variant",
    [
        "schedule.last_batch=carry",
        "schedule.last_batch=short optimizer=adamw",
        "schedule.last_batch=drop sampler=endless",
        "schedule=by_batches dataset=flow sampler.buffer=7 loader.workers=1",
        "schedule=by_batches dataset=sharded sampler.buffer=7",
    ],
)
@pytest.mark.slow
def test_a_run_stopped_at_every_step_ends_as_the_unbroken_one(cli, stop_at, variant):
    cli("train", *FULL, *variant.split(), "hydra.run.dir=whole")
    stop_at(1, "train", *FULL, *variant.split(), "hydra.run.dir=run")
    for step in range(2, 12):
        stop_at(1, "resume", "run", f"loader.workers={step % 2}")
        assert checkpoint("run")["step"] == step
    stop_at(1, "train", *FULL, *variant.split(), "hydra.run.dir=run", status=0)
    assert_same_run("run", "whole")
    assert checkpoint("run")["scaler"] == checkpoint("whole")["scaler"] != {}


@pytest.mark.parametrize("step", [0, 9, 12])
@pytest.mark.slow
def test_a_signal_does_not_wait_for_a_long_validation_which_the_resume_does_again(
    cli, monkeypatch, step
):
    overrides = (*FULL, "schedule.validate_first=true")
    cli("train", *overrides, "hydra.run.dir=whole")
    monkeypatch.setenv("TOY_TROUBLE", f"validation {step}")
    cli("train", *overrides, "hydra.run.dir=run", status=75)
    assert checkpoint("run")["step"] == step and step not in column("run", "step")
    monkeypatch.delenv("TOY_TROUBLE")
    cli("resume", "run")
    assert_same_run("run", "whole")


@pytest.mark.slow
def test_rows_after_the_checkpoint_are_not_doubled_by_a_crash(cli, monkeypatch):
    cli("train", *TOY, "hydra.run.dir=whole")
    monkeypatch.setenv("TOY_TROUBLE", "raise 8 0")
    cli("train", *TOY, "hydra.run.dir=run", status=1)
    assert summary("run")["status"] == "failed" and rows("run")[-1]["step"] == 7
    monkeypatch.delenv("TOY_TROUBLE")
    assert "at step 5" in cli("resume", "run").out
    assert_same_run("run", "whole")
    assert column("run", "perf/seconds") == sorted(column("run", "perf/seconds"))


def test_a_resume_at_step_a_million_reads_no_earlier_record(cli, stop_at):
    overrides = ("schedule.length=1000002batches", "sampler=sequential", "loader.workers=0")
    data = ("+dataset.train.reads=reads", "dataset.train.size=1001", "dataset.val=null")
    stop_at(1, "train", *TOY, *overrides, *data, "hydra.run.dir=run")
    torch.save(checkpoint("run") | {"step": 10**6}, "run/checkpoints/last.pt")
    Path("reads").unlink()
    cli("resume", "run")
    trained = Path("reads").read_text().split()[16:]  # the first show that the data is unchanged
    assert trained == [str((8 * 10**6 + n) % 1001) for n in range(16)]


def test_an_iterable_with_a_state_is_not_read_again_from_its_start(cli, stop_at):
    data = ("dataset=sharded", "dataset.train.sizes=[500]", "+dataset.train.reads=reads")
    overrides = ("schedule=by_batches", "sampler.buffer=16", "loader.workers=0")
    stop_at(9, "train", *TOY, *data, *overrides, "hydra.run.dir=run")
    Path("reads").unlink()
    cli("resume", "run")
    assert min(map(int, Path("reads").read_text().split()[16:])) == 64


@pytest.mark.parametrize(
    "change", ["seed=1", "batch_size=4", "sampler=sequential", "dataset.train.size=37"]
)
def test_another_experiment_is_refused_with_the_difference(stop_at, refused, change):
    stop_at(3, "train", *TOY, "hydra.run.dir=run")
    before = contents("run")
    for command in (("resume", "run"), ("train", *TOY, "hydra.run.dir=run")):
        message = refused(*command, change)
        assert change.partition("=")[0] in message and "evenstep fork run" in message
    assert contents("run") == before


def test_data_that_changed_under_the_same_config_is_refused(cli, refused):
    from support.files import class_folders

    class_folders("photos")
    cli(
        "train",
        "dataset=image_folder",
        "dataset.root=photos",
        "augment.size=16",
        "debug=smoke",
        "hydra.run.dir=run",
    )
    Path("photos/cat/0.jpg").unlink()
    assert "dataset size: 18 there, 17 now" in refused("resume", "run", "schedule.length=8batches")


@pytest.mark.slow
def test_a_finished_run_is_never_overwritten(cli, refused):
    cli("train", *TOY, "hydra.run.dir=run")
    before = contents("run")
    assert "finished already" in cli("train", *TOY, "hydra.run.dir=run").out
    assert "finished already" in cli("resume", "run").out
    assert "evenstep resume run" in refused(
        "train", *TOY, "hydra.run.dir=run", "schedule.length=20batches"
    )
    assert "Make it longer" in refused("resume", "run", "schedule.length=5batches")
    assert contents("run") == before

    said = cli("resume", "run", "schedule.length=20batches").out
    # One warm-up step (5% of 20), and then half a cosine over the other 19, of which 11 are done.
    rate = 0.05 * (1 + math.cos(math.pi * 11 / 19)) / 2
    assert f"LR follows the curve of the new length: {rate:.4g} at step 13" in said
    assert column("run", "lr")[12] == pytest.approx(rate)
    assert checkpoint("run")["step"] == 20 and checkpoint("run", "finished-step-12")["step"] == 12


@pytest.mark.slow
def test_a_damaged_checkpoint_falls_back_to_the_one_before_and_says_so(cli, stop_at):
    cli("train", *FULL, "hydra.run.dir=whole")
    stop_at(7, "train", *FULL, "hydra.run.dir=run")
    last = Path("run/checkpoints/last.pt")
    last.write_bytes(
        last.read_bytes().replace(weights("run")["head.bias"].numpy().tobytes(), bytes(16))
    )
    assert "last.pt is damaged. Falling back" in cli("resume", "run").out
    assert_same_run("run", "whole")


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint_whole(cli, stop_at, refused):
    big = (*TOY, "+model.num_classes=4000")
    cli("train", *big, "hydra.run.dir=whole")
    stop_at(3, "train", *big, "hydra.run.dir=run")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        message = refused("resume", "run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "could not be written" in message and checkpoint("run")["step"] == 3
    cli("resume", "run")
    assert_same_run("run", "whole")


def test_only_the_last_k_checkpoints_and_the_best_are_kept(cli):
    cli(
        "train",
        *TOY,
        "checkpoint.keep=3",
        "schedule.checkpoint_every=2batches",
        "hydra.run.dir=run",
    )
    assert {path.stem for path in Path("run/checkpoints").iterdir()} == {
        "best",
        "last",
        "step-10",
        "step-8",
    }


def test_wall_time_saves_and_stops(cli):
    endless = ("schedule.length=1000000batches", "task.pause=0.01", "schedule.validate_every=never")
    timed = ("launch.time_limit=2seconds", "schedule.checkpoint_every=0.005seconds")
    cli("train", *TOY, *endless, *timed, "hydra.run.dir=run", status=75)
    step = summary("run")["step"]
    assert checkpoint("run")["step"] == step
    assert step == 1 or checkpoint("run", f"step-{step - 1}")["step"] == step - 1


def test_a_nan_loss_names_its_step_and_replaces_no_checkpoint(cli, refused):
    poisoned = ("sampler=sequential", "+dataset.train.at=26", "schedule.log_every=never")
    message = refused(
        "train", *TOY, *poisoned, "schedule.checkpoint_every=2batches", "hydra.run.dir=run"
    )
    assert "nan at step 4" in message and "evenstep show run --step 4" in message
    assert checkpoint("run")["step"] == 2 and summary("run")["status"] == "failed"
    assert " 26 " in cli("show", "run", "--step", 4).out


@pytest.mark.parametrize("patience", ["2epochs", "8batches", "64records"])
def test_patience_ends_a_run_in_any_unit(cli, patience):
    flat = ("optimizer.lr=0", "dataset.train.size=32", "schedule.length=9epochs")
    cli("train", *TOY, *flat, f"best.patience={patience}", "hydra.run.dir=run")
    assert (summary("run")["status"], summary("run")["step"]) == ("finished", 12)


def test_a_fork_goes_on_in_the_stream_and_leaves_its_parent_untouched(cli):
    cli(
        "train",
        *TOY,
        "lr=constant",
        "schedule.length=20batches",
        "task.seen=whole",
        "hydra.run.dir=whole",
    )
    cli("train", *TOY, "lr=constant", "hydra.run.dir=parent")
    before = contents("parent")
    cli("fork", "parent", "schedule.length=20batches", "hydra.run.dir=longer")
    torch.testing.assert_close(weights("longer"), weights("whole"), rtol=0, atol=0)
    assert read_json("longer/run.json")["parent"]["id"] == read_json("parent/run.json")["id"]

    other = ("schedule=by_batches", "schedule.length=10batches", "batch_size=16", "optimizer=adamw")
    cli("fork", "parent", *other, "task.seen=other", "hydra.run.dir=other")
    assert sum(records("other"), []) == sum(records("whole")[12:], [])  # noqa: RUF017
    assert contents("parent") == before


@pytest.mark.slow
def test_a_fork_of_the_weights_alone_starts_at_step_0_with_what_fits(cli, refused):
    cli("train", *TOY, "hydra.run.dir=parent")
    assert "Make it longer" in refused("fork", "parent")
    assert "parent.take=weights" in refused("fork", "parent", "+model.num_classes=9")
    cli(
        "fork",
        "parent",
        "--weights-only",
        "+model.num_classes=9",
        "optimizer.lr=0",
        "hydra.run.dir=run",
    )
    assert rows("run")[0]["step"] == 1 and len(weights("run")["head.bias"]) == 9
    assert torch.equal(weights("run")["body.0.weight"], weights("parent")["body.0.weight"])


def test_a_run_records_its_commit_and_its_packages(cli):
    def git(*arguments):
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        return subprocess.check_output(["git", *identity, *arguments], text=True).strip()

    Path("notes.txt").write_text("old\n")
    git("init"), git("add", "notes.txt"), git("commit", "-m", "first")
    Path("notes.txt").write_text("new\n")
    cli("train", *TOY, "hydra.run.dir=run")
    assert read_json("run/run.json")["sittings"][0]["git_commit"] == git("rev-parse", "HEAD")
    assert read_json("run/run.json")["sittings"][0]["git_dirty"]
    assert f"torch=={torch.__version__.partition('+')[0]}" in Path("run/packages.txt").read_text()
