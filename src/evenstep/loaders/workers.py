"""Any map-style dataset, on a torch DataLoader whose workers live for the whole run."""

import os
import traceback
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from evenstep.errors import UserError, require_at_least
from evenstep.loaders.feed import Feed, RecordError
from evenstep.samplers.stream import MicroBatch


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Workers:
    def __init__(
        self, feed: Feed, local_ranks: int = 1, workers: int | None = None, prefetch: int = 2
    ) -> None:
        if workers is None:
            workers = max(0, min(8, usable_cores() // local_ranks - 1))
        require_at_least("loader.workers", workers, 0)
        require_at_least("loader.prefetch", prefetch, 1)
        self.description = f"workers ({workers} per rank)"
        self.feed, self.workers, self.prefetch = feed, workers, prefetch
        self._requests = _Requests()
        self._loader: DataLoader[Any] | None = None

    def batches(self, micro_batches: Iterable[MicroBatch]) -> Iterator[Any]:
        if self.workers == 0:
            for micro_batch in micro_batches:
                yield self.feed.deliver(self.feed.read(micro_batch), micro_batch)
            return
        self._requests.source = micro_batches
        for batch in self._started():
            if isinstance(batch, _Failure):
                raise batch.kind(batch.message)
            yield self.feed.deliver(batch, self._requests.pending.popleft())

    def close(self) -> None:
        self._loader = None  # a DataLoader stops its workers when it is dropped

    def _started(self) -> DataLoader[Any]:
        if self._loader is None:
            self._loader = DataLoader(
                _Reader(self.feed),
                sampler=self._requests,
                batch_size=None,
                collate_fn=_as_it_is,
                num_workers=self.workers,
                prefetch_factor=self.prefetch,
                persistent_workers=True,
                pin_memory=self.feed.device.type == "cuda",
                generator=torch.Generator(),  # or starting it would draw from the global one
            )
        return self._loader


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


@dataclass
class _Failure:
    """An error as a value: raised inside the DataLoader, it would keep the workers alive."""

    kind: type[Exception]
    message: str


class _Reader(Dataset[Any]):
    def __init__(self, feed: Feed) -> None:
        self.feed = feed

    def __getitem__(self, micro_batch: MicroBatch) -> Any:
        try:
            return self.feed.read(micro_batch)
        except UserError as error:
            return _Failure(UserError, str(error))
        except Exception as error:
            return _Failure(RecordError, f"{error}\n\nIn a worker:\n{traceback.format_exc()}")


def _as_it_is(batch: Any) -> Any:
    return batch
