"""The same config is the same experiment on 1, 2 and 3 ranks, under a real torchrun."""

import functools
import itertools
import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from evenstep.commands.config.composing import compose_dry
from evenstep.commands.config.request import read_request
from evenstep.commands.running.launcher import run_job
from support.runs import assert_same_run, checkpoint, column, rows, summary, weights
from toys.data import point
from toys.learning import Net
from toys.running import STANDALONE, TOY, Process, records, seen

SAMPLERS = {
    "shuffle": "",
    "sequential": "",
    "partial": "sampler.size=20",
    "weighted": "sampler.class_weights=[9,1,0,0]",
    "balanced": "",
    "pk": "sampler.k=3",
    "triplet": "",
    "mixture": "",
    "torch_random": "",
    "torch_batches": "",
    "endless": "",
}
SCHEDULES = {"by_dataset": "", "by_records": "schedule.records_per_epoch=15", "by_batches": ""}
GRID = {
    f"grid-{sampler}-{schedule}-{loader}": f"sampler={sampler} {SAMPLERS[sampler]} loader={loader} "
    f"schedule={schedule} {SCHEDULES[schedule]} dataset=point_arrays batch_size=12 "
    f"schedule.length=5batches loader.workers={int(schedule == 'by_records')}"
    for sampler, schedule in itertools.product(SAMPLERS, SCHEDULES)
    for loader in ("memory", "workers", "threads")
    if loader != "threads" or schedule == "by_records"
}
CASE_1 = {
    f"clock-{sampler}": f"sampler={sampler} {own.replace('k=3', 'k=18')} schedule=by_records "
    "schedule.records_per_epoch=288 batch_size=72 schedule.length=3epochs dataset.train.size=400"
    for sampler, own in SAMPLERS.items()
}
NOISY = "model.noisy=true ema_decay=0.9"
FLOWING = "schedule=by_batches batch_size=5 loader.workers=2 sampler.buffer=8"
TWO_PASSES = "batch_size=29 schedule.length=4batches"
JOBS = CASE_1 | {
    "plain": "batch_size=10 loader.workers={workers} dataset.val.size=101",
    "images": "dataset=fashion_sample model._target_=toys.learning.linear_on_images "
    "loader=workers loader.workers={workers} optimizer.lr=0.005",
    "accumulated": "batch_size=10 micro_batch_size=3 dataset.val.size=1",
    "micro": f"batch_size=24 micro_batch_size=4 {NOISY}",
    "noisy": f"batch_size=12 {NOISY}",
    "long-epoch": "dataset.train.size=100 schedule=by_records schedule.records_per_epoch=250 "
    "batch_size=25 schedule.length=1epoch",
    "idle": "dataset.train.size=33 batch_size=16 schedule.last_batch=short",
    "lone": "dataset.train.size=33 batch_size=16 schedule.last_batch=short model.noisy=true",
    "unused": "+model.spare=true find_unused_parameters=true",
    "tokens": "dataset=sentences model=bigram task=per_token batch_size=7",
    "mined": "task=metric_learning sampler=pk sampler.k=2 micro_batch_size=4 model.noisy=false",
    "flow": f"dataset=flow {FLOWING}",
    "self-split": f"dataset=flow dataset.train.splits_itself=true {FLOWING}",
    "sharded": f"dataset=sharded {FLOWING} {TWO_PASSES}",
    "one-shard": f"dataset=sharded dataset.train.sizes=[58] {FLOWING} {TWO_PASSES}",
}


@functools.cache
def composed(name, overrides):
    watch = [] if "task=" in overrides else [f"task.seen={name}.seen"]
    return compose_dry(read_request([*TOY, *overrides.split(), *watch]))[0]


def job(name, overrides, nproc):
    """In the current folder. Composing takes longer than training, so it is done once."""
    here = Path.cwd()
    found = composed(name, overrides.format(workers=nproc - 1))
    return replace(found, folder=str(here / name), workdir=str(here))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """`runs[nproc] / name` is the folder of each job."""
    folders = {nproc: tmp_path_factory.mktemp(f"ranks{nproc}") for nproc in (1, 2, 3)}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folders[1])
        for name, overrides in (JOBS | GRID).items():
            assert run_job(job(name, overrides, 1)).exit_status == (name == "lone")
        for nproc in (2, 3):
            patch.chdir(folders[nproc])
            if nproc == 3:
                shutil.copytree(folders[2] / "moved", "moved")
            chosen = JOBS | (GRID if nproc == 2 else {"moved": JOBS["plain"]})
            chosen["by-rank"] = f"dataset=flow dataset.train.by_rank=true {FLOWING}"
            jobs = {name: (job(name, each, nproc), "none") for name, each in chosen.items()}
            jobs["stop"] = job("stopped", JOBS["noisy"], nproc), "SIGUSR1 5 1"
            jobs["go on"] = job("stopped", JOBS["noisy"], nproc), "none"
            jobs.setdefault("moved", (job("moved", JOBS["plain"], nproc), "SIGTERM 3 0"))
            Path("jobs.json").write_text(json.dumps(jobs, default=vars))
            Process(
                *STANDALONE, f"--nproc-per-node={nproc}", "-m", "toys.many", "jobs.json"
            ).finish()
    return folders


def assert_close_weights(run, reference, tolerance=1e-5):
    ours, theirs = (
        {k: v for k, v in weights(r).items() if "running" not in k and "tracked" not in k}
        for r in (run, reference)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", GRID)
def test_every_sampler_schedule_and_loader_gives_the_same_records_on_1_and_2_ranks(runs, name):
    expected = records(runs[1] / f"{name.rpartition('-')[0]}-memory.seen")
    assert [len(step) for step in expected] == [12] * 5
    assert records(runs[1] / f"{name}.seen") == records(runs[2] / f"{name}.seen") == expected


@pytest.mark.parametrize("name", CASE_1)
def test_three_epochs_of_288_in_batches_of_72_are_12_steps_with_the_same_rates(runs, name):
    for folder in runs.values():
        assert column(folder / name, "step") == list(range(1, 13))
        assert column(folder / name, "lr") == column(runs[1] / "clock-shuffle", "lr")
        assert seen(folder / f"{name}.seen") == seen(runs[1] / f"{name}.seen")


def test_weights_of_9_to_1_give_9_to_1(runs):
    labels = Counter(n % 4 for step in records(runs[3] / "clock-weighted.seen") for n in step)
    assert set(labels) == {0, 1} and labels[0] / 864 == pytest.approx(0.9, abs=0.03)


def test_the_records_of_a_pk_label_stay_on_one_rank(runs):
    for rank in range(3):
        for line in (runs[3] / f"clock-pk.seen.{rank}").read_text().splitlines():
            assert set(Counter(record % 4 for record, _ in json.loads(line)).values()) == {18}


@pytest.mark.parametrize("name", ["plain", "images"])
def test_1_rank_with_no_workers_and_3_ranks_with_2_see_and_learn_the_same(runs, name):
    for nproc in (2, 3):
        assert seen(runs[nproc] / f"{name}.seen") == seen(runs[1] / f"{name}.seen")
        assert_close_weights(runs[nproc] / name, runs[1] / name)


def test_an_epoch_longer_than_the_dataset_is_not_clipped(runs):
    for folder in runs.values():
        assert sum(map(len, records(folder / "long-epoch.seen"))) == 250


def test_micro_batches_of_3_give_the_gradient_of_10_in_one_pass(runs):
    for folder in runs.values():
        assert_close_weights(folder / "accumulated", runs[1] / "plain")


@pytest.mark.parametrize("name", ["micro", "idle", "unused", "tokens", "mined"])
def test_the_weights_and_losses_do_not_depend_on_the_ranks(runs, name):
    for nproc in (2, 3):
        assert_close_weights(runs[nproc] / name, runs[1] / name)
        expected = pytest.approx(column(runs[1] / name, "train/loss"), abs=1e-5)
        assert column(runs[nproc] / name, "train/loss") == expected


def test_a_batch_of_one_record_is_refused_for_batch_norm_with_the_fix(runs):
    for nproc in (2, 3):
        assert "schedule.last_batch=carry" in (runs[nproc] / "lone.error").read_text()


def test_validation_counts_each_record_once(runs):
    for folder in runs.values():
        last, alone = (summary(each / "plain")["last"] for each in (folder, runs[1]))
        assert (last["val/records"], last["val/accuracy"]) == (101, alone["val/accuracy"])
        assert last["val/loss"] == pytest.approx(alone["val/loss"], abs=1e-5)
        assert summary(folder / "accumulated")["last"]["val/records"] == 1


def test_best_pt_gives_the_logged_score_in_a_plain_model(runs):
    model = Net(noisy=True).eval()
    model.load_state_dict(weights(runs[2] / "noisy", "best"))
    inputs, labels = torch.utils.data.default_collate([point(n) for n in range(11)])
    loss = torch.nn.functional.cross_entropy(model(inputs), labels).item()
    assert loss == pytest.approx(summary(runs[2] / "noisy")["best"]["val/loss"], abs=1e-6)


@pytest.mark.parametrize(
    ("name", "size"), [("flow", 30), ("self-split", 30), ("sharded", 58), ("one-shard", 58)]
)
def test_an_iterable_gives_each_record_once_a_pass_on_any_ranks(runs, name, size):
    for folder in runs.values():
        stream = list(itertools.chain(*records(folder / f"{name}.seen")))
        assert sorted(stream[:size]) == sorted(stream[size:]) == list(range(size))
        assert stream[:size] != stream[size:]
        assert seen(folder / f"{name}.seen") == seen(runs[1] / f"{name}.seen")
        assert summary(folder / name)["last"]["val/records"] == 11


def test_an_iterable_that_splits_itself_by_rank_is_refused(runs):
    assert "do not see the same records" in (runs[2] / "by-rank.error").read_text()


@pytest.mark.parametrize("nproc", [2, 3])
def test_a_signal_to_one_rank_and_a_resume_give_the_unbroken_run(runs, nproc):
    sittings = json.loads((runs[nproc] / "stopped/run.json").read_text())["sittings"]
    assert len(sittings) == 2 and 5 <= sittings[1]["step"] < 12
    assert_same_run(runs[nproc] / "stopped", runs[nproc] / "noisy")


def test_a_run_saved_on_2_ranks_goes_on_with_the_same_records_on_3_and_on_1(runs):
    step = checkpoint(runs[2] / "moved")["step"]
    shutil.copytree(runs[2] / "moved", "moved")
    run_job(job("moved", JOBS["plain"], 1))
    for folder in (runs[3], Path.cwd()):
        assert seen(folder / "moved.seen") == seen(runs[1] / "plain.seen")[step:] != []
        assert [row["step"] for row in rows(folder / "moved")] == list(range(1, 13))
        assert_close_weights(folder / "moved", runs[1] / "plain")
