"""Runs a generator in a worker process, and brings back what it yields."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset

from evenstep.containers import map_leaves
from evenstep.errors import UserError
from evenstep.loaders.worker_process import DEAD_WORKER, Failure, data_loader


def from_worker(make: Callable[[], Iterator[Any]], prefetch: int) -> Iterator[Any]:
    """The worker starts at once, and stops when the result is dropped."""
    # One DataLoader per worker, so that a dataset that shards by worker sees num_workers=1.
    return map(_received, iter(data_loader(_Sender(make), 1, prefetch_factor=prefetch)))


def explain_dead_worker(error: BaseException) -> UserError | None:
    if not DEAD_WORKER.match(str(error)):
        return None
    return UserError(
        f"a loader worker died: {str(error).strip()}\nIf memory ran out, lower sampler.buffer. "
        "To see a crash in the dataset's code, set loader.workers=0."
    )


@dataclass
class _Sender(IterableDataset[Any]):
    make: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        try:
            for value in self.make():
                yield map_leaves(value, _can_pack, _Packed)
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


def _received(value: Any) -> Any:
    if isinstance(value, Failure):
        raise value.kind(value.message)
    return map_leaves(value, lambda each: isinstance(each, _Packed), _Packed.unpack)
