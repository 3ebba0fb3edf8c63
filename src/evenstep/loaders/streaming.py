"""Iterable datasets. Every rank reads all the records, in the same order, and keeps its own."""

import itertools
import os
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import Any

from tqdm import tqdm

from evenstep.errors import UserError
from evenstep.loaders.base import Loaded, Loader
from evenstep.loaders.feed import Feed, check_counts
from evenstep.loaders.piping import explain_dead_worker, from_worker
from evenstep.loaders.workers import default_workers
from evenstep.samplers.stream import ENDLESS, MicroBatch
from evenstep.sources.digest import digest
from evenstep.sources.iterable_trial import state_works
from evenstep.sources.iterables import ShardGroups


class Streaming(Loader):
    """The loader that `in_workers` picks for an iterable dataset."""

    def __init__(
        self, feed: Feed, local_ranks: int = 1, workers: int | None = None, prefetch: int = 2
    ) -> None:
        workers = max(1, default_workers(local_ranks)) if workers is None else workers
        check_counts(workers, prefetch)
        self.feed, self.prefetch = feed, prefetch
        self.groups = ShardGroups(
            feed.dataset, feed.seed, feed.shuffle_buffer if feed.training else None
        )
        self.workers = min(workers, self.groups.count)
        self.description = f"workers ({self.workers} per rank, on an iterable)"
        # Where a resume starts reading: at or before the most recently yielded records.
        self.bookmark: dict[str, Any] = self._start_of_pass(0, 0)
        self._blocks: Any = None
        self.suggests_lanes = local_ranks > 1 or int(os.environ.get("WORLD_SIZE", 1)) > 1

    def notes(self) -> list[str]:
        groups = self.groups
        order = f"shuffled {groups.buffer:,} at a time" if groups.buffer else "in a fixed order"
        resume = "loads its state_dict" if self._state_works else "reads its pass again up to there"
        notes = [
            f"dataset.train is an iterable of {groups.shards} shard(s): every rank reads all of it "
            f"and keeps its slice. Records come {order}. A resume {resume}."
        ]
        if self.suggests_lanes and groups.shards > 1:
            notes.append(
                f"With dataset.lanes=N, up to {groups.shards}, each rank would read only a part."
            )
        return notes

    def explain(self, error: BaseException) -> UserError | None:
        return explain_dead_worker(error) if self.workers else None

    @cached_property
    def _state_works(self) -> bool:
        """A resume takes the result from its bookmark, and so reads no earlier record."""
        if "trial" in self.bookmark:
            return self.bookmark["trial"][-1]
        return state_works(self.feed.dataset)

    def probe(self) -> str:
        """A hash of the first records, which must be the same on every rank."""
        self._open()
        return digest(self._block[:32])

    def batches(self, micro_batches: Iterable[MicroBatch]) -> Iterator[Loaded]:
        self._open()
        try:
            for count, micro_batch in enumerate(micro_batches):
                start = micro_batch.positions.start
                if count == 0 and self.feed.training:
                    self._skip_to(start)
                items = self._take(micro_batch.positions)
                if not items:
                    return
                found = micro_batch.positions[: len(items)]
                micro_batch = MicroBatch(
                    found, micro_batch.records[: len(items)], micro_batch.batch_start
                )
                by_position = dict(zip(micro_batch.records.tolist(), items, strict=True))
                yield self.feed.deliver(
                    self.feed.read(micro_batch, by_position.__getitem__), micro_batch
                )
        finally:
            self.close()

    def close(self) -> None:
        if self._blocks is not None:
            self._blocks.close()
        self._blocks = None

    def _open(self) -> None:
        if self._blocks is None:
            start = self.bookmark if self.feed.training else self._start_of_pass(0, 0)
            self.groups.keeps_state = self.feed.training and self._state_works
            is_usable = start["block"] == 0 or self.groups.keeps_state
            self._blocks = self._read_blocks(start) if is_usable else self._read_pass_again(start)
            self._block: list[Any] = []
            self._start = start["position"]
            self._advance()

    def _advance(self) -> bool:
        self._start += len(self._block)
        self._block, bookmark = next(self._blocks, ([], None))
        if bookmark is not None and self.feed.training:
            self.bookmark = bookmark | {"trial": [self._state_works]}
        return bookmark is not None

    def _skip_to(self, position: int) -> None:
        left = position - self._start
        with tqdm(desc="Skipping to the checkpoint", total=left, unit=" records", delay=1) as bar:
            while self._start + len(self._block) <= position:
                bar.update(len(self._block))
                self._advance()

    def _take(self, positions: range) -> list[Any]:
        items: list[Any] = []
        while True:
            at = positions.start + len(items) - self._start
            items += self._block[at : positions.stop - self._start]
            if len(items) == len(positions) or not self._advance():
                return items

    def _start_of_pass(self, number: int, position: int) -> dict[str, Any]:
        return {
            "position": position,
            "pass": number,
            "block": 0,
            "marks": self.groups.start_of_pass(),
        }

    def _read_pass_again(self, at: dict[str, Any]) -> Iterator[tuple[list[Any], dict[str, Any]]]:
        """For a bookmark of format 1 with a state that would lose records."""
        before = self._read_blocks(self._start_of_pass(at["pass"], 0))
        done = sum(len(items) for items, _ in itertools.islice(before, at["block"]))
        start = self._start_of_pass(at["pass"], at["position"] - done)
        del before  # which stops its workers
        yield from itertools.islice(self._read_blocks(start), at["block"], None)

    def _read_blocks(self, at: dict[str, Any]) -> Iterator[tuple[list[Any], dict[str, Any]]]:
        """Yields each shuffled block, with a bookmark at or before its start."""
        passes, count = ENDLESS if self.feed.training else 1, max(self.workers, 1)
        readers = [
            self._reader(range(n, self.groups.count, count), at, passes) for n in range(count)
        ]
        bookmark = at
        try:
            while at["pass"] < passes:
                chunks = {group: next(readers[group % count]) for group in at["marks"]}
                items = list(itertools.chain.from_iterable(c.items for c in chunks.values()))
                if not items and at["block"] == 0:
                    raise UserError(
                        f"the iterable dataset gave no record in pass {at['pass'] + 1}.\n"
                        "Its __iter__ must start afresh each time that it is called."
                    )
                order = self.groups.order(len(items), "buffer", at["pass"], at["block"])
                yield [items[n] for n in order], bookmark
                position = at["position"] + len(items)
                if marks := {group: c.mark for group, c in chunks.items() if c.mark is not None}:
                    at = {**at, "position": position, "block": at["block"] + 1, "marks": marks}
                    bookmark = at if self.groups.keeps_state else bookmark
                else:
                    at = bookmark = self._start_of_pass(at["pass"] + 1, position)
        finally:
            readers.clear()  # a DataLoader stops its workers when it is dropped

    def _reader(self, groups: range, at: dict[str, Any], passes: int) -> Iterator[Any]:
        if self.workers == 0:
            return self.groups.chunks(groups, at, passes)
        return from_worker(
            partial(self.groups.chunks, groups, at, passes), self.prefetch * len(groups)
        )
