"""`dataset.lanes`: each rank reads only its own shards, and a step has the same records."""

import os
from collections import Counter
from pathlib import Path

import pytest
import torch

from support.runs import assert_same_run, summary
from toys.own import Blobs, StopAt, Stoppable, node, own
from toys.ranks import own_on_ranks

SIZES = [9, 14, 11, 20, 7, 12, 10, 13, 16]


class Shards(torch.utils.data.IterableDataset):
    """It writes down each record that is read. A record's first feature is its number."""

    def __init__(self, size, numbers=None):
        self.size, self.numbers = size, numbers or range(len(SIZES))
        self.num_shards = len(self.numbers)

    def shard(self, num_shards, index):
        return type(self)(self.size, self.numbers[index::num_shards])

    def __iter__(self):
        for number in self.numbers:
            yield from map(self.record, range(100 * number, 100 * number + SIZES[number]))

    def record(self, number):
        with Path(f"read-{self.size}.txt").open("a") as file:
            print(os.environ.get("RANK", 0), number, file=file)
        inputs, label = Blobs()[number % 32]
        return torch.cat([torch.tensor([number / 1024]), inputs[1:]]), label


class Stateful(Shards):
    at = start = 0

    def __iter__(self):
        (self.at, self.start), number = (self.start, 0), self.numbers[0]
        while self.at < SIZES[number]:
            self.at += 1
            yield self.record(100 * number + self.at - 1)

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


class Noting(Stoppable):
    def on_start(self, context):
        self.context = context

    def loss(self, model, batch):
        if torch.is_grad_enabled():
            with Path(f"{self.context.folder.name}.{self.context.rank}.txt").open("a") as file:
                print(*(batch[0][:, 0] * 1024).long().tolist(), file=file)
        return super().loss(model, batch)


def laned(data=Shards, name="own", *more):
    top = {"callbacks": {"stop": node(StopAt, step=9)}}
    made = own(task=Noting, data=data, name=name, top=top, lanes=4)
    fixed = "schedule=by_batches schedule.length=24batches exact=true micro_batch_size=2"
    return *made, *fixed.split(), "sampler=shuffle", "sampler.buffer=16", *more


def trained(run):
    return [list(map(int, line.split())) for line in Path(f"{run}.0.txt").read_text().splitlines()]


@pytest.mark.parametrize("data", [Shards, Stateful])
def test_each_lane_fills_its_slots_from_its_own_shards_with_any_workers_and_across_a_resume(
    cli, data
):
    said = cli("train", *laned(data), "hydra.run.dir=run").out
    assert ("loads each lane's state" in said) == (data is Stateful)
    shards = []
    for lane in range(4):
        records = [record for micro_batch in trained("run")[lane::4] for record in micro_batch]
        shards.append({record // 100 for record in records})
        whole = [100 * shard + n for shard in shards[-1] for n in range(SIZES[shard])]
        assert sorted(records[: len(whole)]) == sorted(whole) != records[: len(whole)]
    assert sorted(shard for own_shards in shards for shard in own_shards) == list(range(9))
    assert summary("run")["last"]["val/records"] == sum(SIZES)
    cli("train", *laned(data), "loader.workers=3", "hydra.run.dir=broken", status=75)
    cli("resume", "broken", "loader.workers=1")
    assert trained("broken") == trained("run")
    assert_same_run("broken", "run")


@pytest.mark.slow
def test_1_2_and_4_ranks_read_each_record_once_and_resume_each_other(cli):
    overrides = laned(Stateful)
    own_on_ranks(4, {"broken": overrides})
    for path in Path().glob("read-*"):
        path.unlink()
    own_on_ranks(2, {"two": laned(Stateful, "own", "schedule.length=100batches")})
    reads = [line.split() for line in Path("read-32.txt").read_text().splitlines()]
    checked = 3 * 16  # before training, rank 0 reads the first records a few times
    assert len(reads) <= 1.1 * 800 + checked
    validated = Path("read-11.txt").read_text().split()[1::2][-sum(SIZES) :]
    assert Counter(validated).most_common(1)[0][1] == 1
    assert len(Path("read-11.txt").read_text().splitlines()) <= sum(SIZES) + checked
    own_on_ranks(2, {"broken": overrides})
    cli("train", *overrides, "hydra.run.dir=one")
    assert_same_run("broken", "one")
    assert "to the bit" in cli("replay", "broken", "--step=20").out


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ("dataset.lanes=16 batch_size=16", "9 shard(s)"),
        ("dataset.lanes=3", "does not divide batch_size=8"),
        ("launch.nproc=3", "over 3 ranks"),
        ("micro_batch_size=3", "micro_batch_size=3"),
        ("batch_ramp=[{until:1batch,batch_size:4}]", "batch_ramp"),
        ("dataset.train._target_=toys.own.Blobs", "is for iterables"),
    ],
)
def test_lanes_that_do_not_fit_are_refused(refused, more, said):
    assert said in refused("plan", *laned(), *more.split())


def test_the_plan_suggests_lanes_for_several_ranks(cli):
    assert "dataset.lanes=N" in cli("plan", *laned(), "dataset.lanes=null", "launch.nproc=2").out
