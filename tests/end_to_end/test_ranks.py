"""The same config is the same experiment on 1, 2 and 3 ranks, under a real torchrun."""

import itertools
import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch

from evenstep.launch.launcher import run_job
from support.runs import assert_same_run, checkpoint, column, rows, summary, weights
from toys.data import point
from toys.learning import Net
from toys.ranks import job, run_on_ranks, train_all
from toys.running import records, seen

pytestmark = pytest.mark.slow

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
CLOCK = {
    f"clock-{sampler}": f"sampler={sampler} {own.replace('k=3', 'k=18')} schedule=by_records "
    "schedule.records_per_epoch=288 batch_size=72 schedule.length=3epochs dataset.train.size=400"
    for sampler, own in SAMPLERS.items()
}
NOISY = "model.noisy=true ema_decay=0.9"
FLOWING = "schedule=by_batches batch_size=5 loader.workers=2 sampler.buffer=8"
TWO_PASSES = "batch_size=29 schedule.length=4batches"
JOBS = {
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
}
ITERABLES = {
    "by-rank": f"dataset=flow dataset.train.by_rank=true {FLOWING}",
    "flow": f"dataset=flow {FLOWING}",
    "self-split": f"dataset=flow dataset.train.splits_itself=true {FLOWING}",
    "sharded": f"dataset=sharded {FLOWING} {TWO_PASSES}",
    "one-shard": f"dataset=sharded dataset.train.sizes=[58] {FLOWING} {TWO_PASSES}",
}


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    return train_all(tmp_path_factory, GRID, (1, 2))


@pytest.fixture(scope="module")
def clock(tmp_path_factory):
    return train_all(tmp_path_factory, CLOCK)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return train_all(tmp_path_factory, JOBS)


@pytest.fixture(scope="module")
def iterables(tmp_path_factory):
    return train_all(tmp_path_factory, ITERABLES)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """`stopped` gets a signal and is resumed. `moved` stops on 2 ranks, and resumes on 3."""
    folders = {nproc: tmp_path_factory.mktemp(f"stopped{nproc}") for nproc in (2, 3)}
    with pytest.MonkeyPatch.context() as patch:
        for nproc, folder in folders.items():
            patch.chdir(folder)
            if nproc == 3:
                shutil.copytree(folders[2] / "moved", "moved")
            noisy, moved = job("stopped", JOBS["noisy"], nproc), job("moved", JOBS["plain"], nproc)
            jobs = {"stop": (noisy, "SIGUSR1 5 1"), "resume": (noisy, "none")}
            run_on_ranks(nproc, jobs | {"moved": (moved, "SIGTERM 3 0" if nproc == 2 else "none")})
    return folders


def assert_close_weights(run, reference, tolerance=1e-5):
    ours, theirs = (
        {k: v for k, v in weights(r).items() if "running" not in k and "tracked" not in k}
        for r in (run, reference)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", GRID)
def test_every_sampler_schedule_and_loader_gives_the_same_records_on_1_and_2_ranks(grid, name):
    expected = records(grid[1] / f"{name.rpartition('-')[0]}-memory.seen")
    assert [len(step) for step in expected] == [12] * 5
    assert records(grid[1] / f"{name}.seen") == records(grid[2] / f"{name}.seen") == expected


@pytest.mark.parametrize("name", CLOCK)
def test_three_epochs_of_288_in_batches_of_72_are_12_steps_with_the_same_rates(clock, name):
    for folder in clock.values():
        assert column(folder / name, "step") == list(range(1, 13))
        assert column(folder / name, "lr") == column(clock[1] / "clock-shuffle", "lr")
        assert seen(folder / f"{name}.seen") == seen(clock[1] / f"{name}.seen")


def test_weights_of_9_to_1_give_9_to_1(clock):
    labels = Counter(n % 4 for step in records(clock[3] / "clock-weighted.seen") for n in step)
    assert set(labels) == {0, 1} and labels[0] / 864 == pytest.approx(0.9, abs=0.03)


def test_the_records_of_a_pk_label_stay_on_one_rank(clock):
    for rank in range(3):
        for line in (clock[3] / f"clock-pk.seen.{rank}").read_text().splitlines():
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
def test_an_iterable_gives_each_record_once_a_pass_on_any_ranks(iterables, name, size):
    for folder in iterables.values():
        stream = list(itertools.chain(*records(folder / f"{name}.seen")))
        assert sorted(stream[:size]) == sorted(stream[size:]) == list(range(size))
        assert stream[:size] != stream[size:]
        assert seen(folder / f"{name}.seen") == seen(iterables[1] / f"{name}.seen")
        assert summary(folder / name)["last"]["val/records"] == 11


def test_an_iterable_that_splits_itself_by_rank_is_refused(iterables):
    assert "do not see the same records" in (iterables[2] / "by-rank.error").read_text()


@pytest.mark.parametrize("nproc", [2, 3])
def test_a_signal_to_one_rank_and_a_resume_give_the_unbroken_run(runs, stopped, nproc):
    attempts = json.loads((stopped[nproc] / "stopped/run.json").read_text())["sittings"]
    assert len(attempts) == 2 and 5 <= attempts[1]["step"] < 12
    assert_same_run(stopped[nproc] / "stopped", runs[nproc] / "noisy")


def test_a_run_saved_on_2_ranks_goes_on_with_the_same_records_on_3_and_on_1(runs, stopped):
    step = checkpoint(stopped[2] / "moved")["step"]
    shutil.copytree(stopped[2] / "moved", "moved")
    run_job(job("moved", JOBS["plain"], 1))
    for folder in (stopped[3], Path.cwd()):
        assert seen(folder / "moved.seen") == seen(runs[1] / "plain.seen")[step:] != []
        assert [row["step"] for row in rows(folder / "moved")] == list(range(1, 13))
        assert_close_weights(folder / "moved", runs[1] / "plain")
