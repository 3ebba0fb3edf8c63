"""Iterable datasets under `dataset.lanes`: each rank and worker reads only its own shards."""

import itertools
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

from evenstep.errors import UserError
from evenstep.loaders.base import Loaded, Loader
from evenstep.loaders.feed import Feed, check_counts
from evenstep.loaders.piping import explain_dead_worker, from_worker
from evenstep.loaders.workers import default_workers
from evenstep.samplers.stream import MicroBatch
from evenstep.sources.iterable_trial import state_works
from evenstep.sources.lanes import START, Bookmark, LaneReader, Lanes

_POSITIONS_A_LANE = 2**40  # in validation, where a lane's length is not known beforehand


class LaneLoader(Loader):
    """The loader that `in_workers` picks for an iterable dataset with lanes."""

    bookmark_is_per_rank = True

    def __init__(
        self, feed: Feed, lanes: Lanes, local_ranks: int, workers: int | None, prefetch: int
    ) -> None:
        workers = max(1, default_workers(local_ranks)) if workers is None else workers
        check_counts(workers, prefetch)
        self.feed, self.lanes, self.prefetch = feed, lanes, prefetch
        buffer = feed.shuffle_buffer if feed.training else None
        self.reader = LaneReader(feed.dataset, feed.seed, buffer, lanes.count)
        self.workers = min(workers, len(lanes.mine))
        self.description = f"workers ({self.workers} per rank, on {lanes.count} lanes)"
        self.bookmark: dict[str, Any] = {}  # by lane, and the trial's result

    def notes(self) -> list[str]:
        reader, count = self.reader, self.lanes.count
        least, rest = divmod(reader.shards, count)
        shards = f"{least} or {least + 1}" if rest else str(least)
        resume = "loads each lane's state" if self._state_works else "reads each lane's pass again"
        notes = [
            f"dataset.train has {count} lanes of {shards} shard(s), and the order depends on that "
            "number. Each lane gives as many records, so one with fewer starts its next pass "
            f"sooner, and its records are seen more often. A resume {resume}."
        ]
        return notes

    def explain(self, error: BaseException) -> UserError | None:
        return explain_dead_worker(error) if self.workers else None

    def batches(self, micro_batches: Iterable[MicroBatch]) -> Iterator[Loaded]:
        for micro_batch, items in (self._training if self.feed.training else self._scoring)(
            micro_batches
        ):
            in_order = iter(items)
            batch = self.feed.read(micro_batch, lambda _: next(in_order))  # noqa: B023
            yield self.feed.deliver(batch, micro_batch)

    @cached_property
    def _state_works(self) -> bool:
        if "trial" in self.bookmark:
            return self.bookmark["trial"][-1]
        dataset, shards = self.feed.dataset, self.reader.shards
        return state_works(dataset.shard(num_shards=shards, index=0) if shards > 1 else dataset)

    def _training(
        self, micro_batches: Iterable[MicroBatch]
    ) -> Iterator[tuple[MicroBatch, list[Any]]]:
        lanes, readers, step = self.lanes, None, -1
        self.reader.keeps_state = self._state_works
        for micro_batch in micro_batches:
            if readers is None:
                step = micro_batch.batch_start // lanes.batch_size - 1
                marks = {lane: self.bookmark.get(f"lane {lane}", START) for lane in lanes.mine}
                readers = self._started(partial(_steps, self.reader, marks, step + 1, lanes.slots))
            while step < micro_batch.batch_start // lanes.batch_size:
                step += 1
                taken = {lane: own for reader in readers for lane, own in next(reader).items()}
                items = [item for lane in lanes.mine for item in taken[lane][0]]
                self.bookmark = {f"lane {lane}": own[1] for lane, own in taken.items()}
                self.bookmark["trial"] = [self._state_works]
            first = (
                micro_batch.positions.start - micro_batch.batch_start - lanes.mine[0] * lanes.slots
            )
            yield micro_batch, items[first : first + len(micro_batch.positions)]

    def _scoring(self, _asked: Iterable[MicroBatch]) -> Iterator[tuple[MicroBatch, list[Any]]]:
        """Cuts each lane into batches of its own, so that they do not depend on the ranks."""
        readers = self._started(partial(_one_pass, self.reader, self.lanes.batch_size))
        for start, items in filter(
            None, itertools.chain.from_iterable(itertools.zip_longest(*readers))
        ):
            positions = range(start, start + len(items))
            yield (
                MicroBatch(positions, np.arange(len(items)) + start % _POSITIONS_A_LANE, start),
                items,
            )

    def _started(self, read: Any) -> list[Iterator[Any]]:
        mine, count = self.lanes.mine, self.workers
        if count == 0:
            return [read(mine)]
        return [from_worker(partial(read, mine[n::count]), self.prefetch) for n in range(count)]


def _steps(
    reader: LaneReader, marks: dict[int, Bookmark], done: int, slots: int, lanes: range
) -> Iterator[dict[int, tuple[list[Any], Bookmark]]]:
    """For each step after `done`: each lane's records, and a bookmark at or before its last."""
    records = {}
    for lane in lanes:
        skipped = done * slots - marks[lane]["records"]
        records[lane] = itertools.islice(reader.records(lane, marks[lane]), skipped, None)
    while True:
        taken = {lane: list(itertools.islice(each, slots)) for lane, each in records.items()}
        yield {lane: ([item for item, _ in own], own[-1][1]) for lane, own in taken.items()}


def _one_pass(reader: LaneReader, size: int, lanes: range) -> Iterator[tuple[int, list[Any]]]:
    for lane in lanes:
        records, start = reader.one_pass(lane), lane * _POSITIONS_A_LANE
        while items := list(itertools.islice(records, size)):
            yield start, items
            start += size
