"""Iterable datasets. Every rank reads all the records, in the same order, and keeps its own."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.utils.data import IterableDataset
from tqdm import tqdm

from evenstep.containers import map_leaves
from evenstep.errors import UserError
from evenstep.loaders.base import Loaded, Loader
from evenstep.loaders.feed import Feed, check_counts
from evenstep.loaders.worker_process import DEAD_WORKER, Failure, data_loader
from evenstep.loaders.workers import default_workers
from evenstep.samplers.stream import ENDLESS, MicroBatch
from evenstep.sources.digest import digest
from evenstep.sources.iterable_trial import Trial, try_out
from evenstep.sources.iterables import Chunk, Lanes


class Streaming(Loader):
    """The loader that `in_workers` picks for an iterable dataset."""

    def __init__(
        self, feed: Feed, local_ranks: int = 1, workers: int | None = None, prefetch: int = 2
    ) -> None:
        workers = max(1, default_workers(local_ranks)) if workers is None else workers
        check_counts(workers, prefetch)
        self.feed, self.prefetch = feed, prefetch
        self.lanes = Lanes(feed.dataset, feed.seed, feed.shuffle_buffer if feed.training else None)
        self.workers = min(workers, self.lanes.count)
        self.description = f"workers ({self.workers} per rank, on an iterable)"
        # Where a resume starts reading: at or before the most recently yielded records.
        self.bookmark: dict[str, Any] = self._start_of_pass(0, 0)
        self._blocks: Any = None

    def notes(self) -> list[str]:
        lanes, trial = self.lanes, self._trial
        order = f"shuffled {lanes.buffer:,} at a time" if lanes.buffer else "in a fixed order"
        resume = "loads its state_dict" if trial.state_works else "reads its pass again up to there"
        notes = [
            f"dataset.train is an iterable of {lanes.shards} shard(s): every rank reads all of it "
            f"and keeps its slice. Records come {order}. A resume {resume}."
        ]
        if not trial.repeats:
            notes.append(
                "Two copies of dataset.train gave different records, so this run cannot be "
                "repeated or resumed exactly. Seed what it draws from."
            )
        return notes

    def explain(self, error: BaseException) -> UserError | None:
        if self.workers == 0 or not DEAD_WORKER.match(str(error)):
            return None
        return UserError(
            f"a loader worker died: {str(error).strip()}\nIf memory ran out, lower sampler.buffer. "
            "To see a crash in the dataset's code, set loader.workers=0."
        )

    @cached_property
    def _trial(self) -> Trial:
        """A resume takes the result from its bookmark, and so reads no earlier record."""
        if "trial" in self.bookmark:
            return Trial(*self.bookmark["trial"])
        return try_out(self.feed.dataset)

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
            self.lanes.keeps_state = self.feed.training and self._trial.state_works
            is_usable = start["block"] == 0 or self.lanes.keeps_state
            self._blocks = self._read_blocks(start) if is_usable else self._read_pass_again(start)
            self._block: list[Any] = []
            self._start = start["position"]
            self._advance()

    def _advance(self) -> bool:
        self._start += len(self._block)
        self._block, bookmark = next(self._blocks, ([], None))
        if bookmark is not None and self.feed.training:
            self.bookmark = bookmark | {"trial": list(self._trial)}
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
            "marks": self.lanes.start_of_pass(),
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
            self._reader(range(n, self.lanes.count, count), at, passes) for n in range(count)
        ]
        bookmark = at
        try:
            while at["pass"] < passes:
                chunks = {lane: _received(readers[lane % count]) for lane in at["marks"]}
                items = list(itertools.chain.from_iterable(c.items for c in chunks.values()))
                if not items and at["block"] == 0:
                    raise UserError(
                        f"the iterable dataset gave no record in pass {at['pass'] + 1}.\n"
                        "Its __iter__ must start afresh each time that it is called."
                    )
                order = self.lanes.order(len(items), "buffer", at["pass"], at["block"])
                yield [items[n] for n in order], bookmark
                position = at["position"] + len(items)
                if marks := {lane: c.mark for lane, c in chunks.items() if c.mark is not None}:
                    at = {**at, "position": position, "block": at["block"] + 1, "marks": marks}
                    bookmark = at if self.lanes.keeps_state else bookmark
                else:
                    at = bookmark = self._start_of_pass(at["pass"] + 1, position)
        finally:
            readers.clear()  # a DataLoader stops its workers when it is dropped

    def _reader(self, lanes: range, at: dict[str, Any], passes: int) -> Iterator[Any]:
        if self.workers == 0:
            return self.lanes.chunks(lanes, at, passes)
        # One DataLoader per worker, so that a dataset that shards by worker sees num_workers=1.
        reader = _Reader(self.lanes, lanes, at, passes)
        return iter(data_loader(reader, 1, prefetch_factor=self.prefetch * len(lanes)))


@dataclass
class _Reader(IterableDataset[Any]):
    lanes: Lanes
    mine: range
    start: dict[str, Any]
    passes: int

    def __iter__(self) -> Iterator[Any]:
        try:
            for chunk in self.lanes.chunks(self.mine, self.start, self.passes):
                yield Chunk(map_leaves(chunk.items, _can_pack, _Packed), chunk.mark)
        except Exception as error:
            yield Failure.of(error)


def _can_pack(value: object) -> bool:
    """A subclass, such as torchvision's `Mask`, would lose its type."""
    return type(value) is torch.Tensor and value.layout == torch.strided


class _Packed:
    """A tensor sent between processes as bytes. A shared tensor would use a file descriptor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.dtype, self.shape = tensor.dtype, tensor.shape
        self.content = tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().copy()

    def unpack(self) -> torch.Tensor:
        if not len(self.content):
            return torch.empty(self.shape, dtype=self.dtype)
        return torch.from_numpy(self.content).view(self.dtype).view(self.shape)


def _received(reader: Iterator[Any]) -> Chunk:
    if isinstance(chunk := next(reader), Failure):
        raise chunk.kind(chunk.message)
    items = map_leaves(chunk.items, lambda value: isinstance(value, _Packed), _Packed.unpack)
    return Chunk(items, chunk.mark)
