"""Any map-style dataset, on a torch DataLoader whose workers live for the whole run."""

import multiprocessing
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from evenstep.augment import Transforms
from evenstep.augment.fast_choice import as_resized_crop
from evenstep.containers import map_leaves, map_tensors
from evenstep.errors import UserError
from evenstep.loaders.base import Loaded, Loader
from evenstep.loaders.feed import (
    Feed,
    check_counts,
    is_out_of_shared_memory,
    usable_cores,
)
from evenstep.loaders.worker_process import DEAD_WORKER, SHARED_MEMORY_ADVICE, Failure, data_loader
from evenstep.samplers.stream import MicroBatch
from evenstep.sources.image_files import ImageFiles


def default_workers(local_ranks: int) -> int:
    return max(0, min(8, usable_cores() // local_ranks - 1))


class Workers(Loader):
    """The loader that `in_workers` picks for a map-style dataset."""

    def __init__(
        self, feed: Feed, local_ranks: int = 1, workers: int | None = None, prefetch: int = 2
    ) -> None:
        workers = default_workers(local_ranks) if workers is None else workers
        check_counts(workers, prefetch)
        self.description = f"workers ({workers} per rank)"
        self.feed, self.workers, self.prefetch = feed, workers, prefetch
        self._requests = _Requests()
        self._reader = _Reader(feed, workers)
        self._loader: DataLoader[Any] | None = None

    def batches(self, micro_batches: Iterable[MicroBatch]) -> Iterator[Loaded]:
        if self.workers == 0:
            for micro_batch in self.feed.reading_ahead(micro_batches):
                yield self.feed.deliver(self.feed.read(micro_batch), micro_batch)
            return
        self._requests.source = micro_batches
        for batch in self._started():
            if isinstance(batch, Failure):
                raise batch.kind(batch.message)
            yield self.feed.deliver(batch.content, self._requests.pending.popleft())

    def notes(self) -> list[str]:
        augment, notes = self.feed.image_augment, []
        if type(augment) is Transforms and self.feed.is_plain(ImageFiles):
            if self.feed.collate is None and (keys := as_resized_crop(augment.train)):
                notes.append(f"These transforms load faster, with other draws, as: {keys}")
                notes.append(
                    "That validates on a centre crop of augment.val_crop of the short side."
                )
        return notes

    def activity(self) -> str | None:
        records = ", ".join(map(str, self._reader.progress[1::2]))
        return None if self._loader is None else f"its workers last began the record(s) {records}"

    def close(self) -> None:
        self._loader = None  # a DataLoader stops its workers when it is dropped

    def explain(self, error: BaseException) -> UserError | None:
        """torch reports a dead worker from a signal handler, in whatever code is running."""
        if not (found := DEAD_WORKER.match(str(error))):
            return None
        if is_out_of_shared_memory(error):
            return UserError(SHARED_MEMORY_ADVICE)
        pids, records = self._reader.progress[::2], self._reader.progress[1::2]
        if int(found[1]) not in pids:
            return None
        record = records[pids.index(int(found[1]))]
        split = "training" if self.feed.training else "validation"
        return UserError(
            f"a loader worker died; the last that it read was {split} record {record}.\n"
            f"{str(error).strip()}\nIf memory ran out, lower loader.workers. To see a crash in "
            "the dataset's code, set loader.workers=0."
        )

    def _started(self) -> DataLoader[Any]:
        if self._loader is None:
            self._loader = data_loader(
                self._reader,
                self.workers,
                sampler=self._requests,
                prefetch_factor=self.prefetch,
                persistent_workers=True,
                multiprocessing_context="spawn" if self.feed.is_remote else None,  # for obstore
                pin_memory=self.feed.device.type == "cuda",
            )
        return self._loader


@dataclass
class _Batch:
    """Hides the batch from the DataLoader, whose pinning would rebuild its containers."""

    content: Any

    def pin_memory(self) -> "_Batch":
        def can_pin(value: Any) -> bool:
            return hasattr(value, "pin_memory")

        return _Batch(map_leaves(self.content, can_pin, lambda each: each.pin_memory()))


def _shared(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.share_memory_() if tensor.layout == torch.strided else tensor


class _Requests:
    """The DataLoader's sampler. It remembers what was asked for and has not yet come back."""

    def __init__(self) -> None:
        self.source: Iterable[MicroBatch] = ()
        self.pending: deque[MicroBatch] = deque()

    def __iter__(self) -> Iterator[MicroBatch]:
        self.pending.clear()
        for micro_batch in self.source:
            self.pending.append(micro_batch)
            yield micro_batch


class _Reader(Dataset[Any]):
    def __init__(self, feed: Feed, workers: int) -> None:
        self.feed = feed
        # Each worker's pid and current record, in shared memory, to report if the worker dies.
        self.progress: Any = multiprocessing.RawArray("q", 2 * workers) if workers else []

    def __getitem__(self, micro_batch: MicroBatch) -> Any:
        slot = 2 * get_worker_info().id  # type: ignore[union-attr]
        self.progress[slot] = multiprocessing.current_process().pid

        def item(record: int) -> Any:
            self.progress[slot + 1] = record
            return self.feed.item_to_augment(record)

        try:
            self.feed.read_ahead(micro_batch)
            # Share memory here: in the queue's feeder thread, running out would hang silently.
            return _Batch(map_tensors(self.feed.read(micro_batch, item), _shared))
        except Exception as error:
            return Failure.of(error)
