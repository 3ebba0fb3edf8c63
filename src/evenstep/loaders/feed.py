"""What every loader is given, and the plain way to read it that the faster ones must match."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import torch
from torch.utils.data import default_collate

from evenstep.augment import Augment, Mix, Place
from evenstep.errors import UserError, require_at_least
from evenstep.keys import Ints, seed_globals
from evenstep.loaders.containers import to_device
from evenstep.samplers.stream import MicroBatch
from evenstep.sources.arrays import ArrayDataset
from evenstep.sources.image_files import ImageFiles
from evenstep.sources.splits import unwrapped

Loaded = tuple[MicroBatch, Any]


class Loader(Protocol):
    description: str

    def batches(self, micro_batches: Iterable[MicroBatch]) -> Iterator[Loaded]:
        """Each micro-batch with its data on the device, in order."""

    def close(self) -> None: ...


class RecordError(Exception):
    """The dataset or the augmentation raised on a record."""


def usable_cores() -> int:
    if shared_out := os.environ.get("EVENSTEP_CORES"):  # by a sweep, among its jobs
        return int(shared_out)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def check_counts(workers: int, prefetch: int) -> None:
    require_at_least("loader.workers", workers, 0)
    require_at_least("loader.prefetch", prefetch, 1)


@dataclass(frozen=True)
class Feed:
    dataset: Any
    seed: int = 0
    augment: Augment = field(default_factory=Augment)
    collate: Callable[[list[Any]], Any] | None = None
    training: bool = True
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    shuffle_buffer: int | None = None  # for an iterable dataset
    largest_batch: int = 1024  # for a loader that must make room in advance

    @cached_property
    def _unwrapped(self) -> tuple[Any, Ints | None]:
        return unwrapped(self.dataset)

    @property
    def source(self) -> Any:
        """The dataset under any Subsets."""
        return self._unwrapped[0]

    def in_source(self, records: Ints) -> Ints:
        subset = self._unwrapped[1]
        return records if subset is None else subset[records]

    def is_plain(self, *kinds: type) -> bool:
        """Whether the source is one of these, and no subclass has changed what an item is."""
        getter = getattr(type(self.source), "__getitem__", None)
        return any(getter is vars(kind)["__getitem__"] for kind in kinds)

    def place(self, positions: range, batch_start: int) -> Place:
        return Place(self.seed, positions, batch_start, self.training)

    def read(self, micro_batch: MicroBatch, get: Callable[[int], Any] | None = None) -> Any:
        """A collated micro-batch on the CPU, a record at a time."""
        get, augment = get or self.item, self.augment
        purpose = "record" if self.training else "validation record"
        items = []
        for position, record in zip(
            micro_batch.positions, micro_batch.records.tolist(), strict=True
        ):
            seed_globals(self.seed, purpose, position)
            try:
                item = get(record)
                if type(augment) is not Augment:
                    place = self.place(range(position, position + 1), micro_batch.batch_start)
                    item = augment.record(item, place)
            except Exception as error:
                raise self.blame(record, error) from error
            items.append(item)
        return self._collated(items)

    @cached_property
    def item(self) -> Callable[[int], Any]:
        if self.augment.scales_images and self.is_plain(ArrayDataset, ImageFiles):
            return self._unscaled
        return self.dataset.__getitem__

    @property
    def image_augment(self) -> Augment:
        """The augmentation of single images, under any mixing of them."""
        return self.augment.base if type(self.augment) is Mix else self.augment

    def deliver(self, batch: Any, micro_batch: MicroBatch, augmented: bool = False) -> Loaded:
        """Moves a collated micro-batch to the device, and augments it there.

        `augmented` says that the loader has done the work of `image_augment` itself.
        """
        if self.device.type != "cpu":
            batch = to_device(batch, self.device)
        if augmented and type(self.augment) is not Mix:
            return micro_batch, batch
        finish = self.augment.mix if augmented else self.augment.batch  # type: ignore[attr-defined]
        return micro_batch, finish(
            batch, self.place(micro_batch.positions, micro_batch.batch_start)
        )

    def blame(self, record: int, error: Exception) -> Exception:
        name = f"{'training' if self.training else 'validation'} record {record}"
        if isinstance(error, UserError):
            return UserError(f"{name}: {error}")
        return RecordError(f"{name} raised {error!r}")

    def _unscaled(self, record: int) -> Any:
        return self.source.unscaled(int(self.in_source(record)))  # type: ignore[arg-type]

    def _collated(self, items: list[Any]) -> Any:
        if self.collate is not None:
            return self.collate(items)
        try:
            return default_collate(items)
        except (RuntimeError, TypeError) as error:
            if is_out_of_shared_memory(error):
                raise
            raise UserError(
                f"the dataset's items cannot be stacked into a batch: {error}\n"
                "For images pick an augment (crop_flip, or imagenet if they differ in size); "
                "for anything else set dataset.collate."
            ) from error


def is_out_of_shared_memory(error: BaseException) -> bool:
    return any(sign in str(error) for sign in ("shared memory", "</torch_", "Bus error"))
