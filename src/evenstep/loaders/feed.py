"""The input of every loader, and the reference way to read it, which fast loaders must match."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.utils.data import default_collate

from evenstep.attributes import find_inside
from evenstep.augment import Augment, Mix, Place, Transforms
from evenstep.errors import UserError, require_at_least, require_at_most
from evenstep.loaders.base import Loaded
from evenstep.loaders.upload import upload
from evenstep.rng import Ints, seed_globals
from evenstep.samplers.stream import MicroBatch
from evenstep.sources.arrays import ArrayDataset
from evenstep.sources.buckets import Bucket
from evenstep.sources.generators import generators_in, seed_generators
from evenstep.sources.image_files import ImageFiles
from evenstep.sources.kinds import is_iterable, unwrapped
from evenstep.sources.lanes import Lanes
from evenstep.sources.remote import REQUESTS, RemoteReader
from evenstep.sources.text.token_rows import TokenRows


class RecordError(Exception):
    """The dataset or the augmentation raised on a record."""


def usable_cores() -> int:
    if assigned := os.environ.get("EVENSTEP_CORES"):  # a sweep sets this for each job
        return int(assigned)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def check_counts(workers: int, prefetch: int) -> None:
    require_at_least("loader.workers", workers, 0)
    require_at_least("loader.prefetch", prefetch, 1)
    require_at_most("loader.workers", workers, 1024)
    require_at_most("loader.prefetch", prefetch, 10_000)


@dataclass(frozen=True)
class Feed:
    """Everything that a loader needs in order to turn record indices into a batch on the device.

    Args:
        dataset: A map-style or iterable dataset.
        seed: The run's seed.
        augment: The augmentation. The default does nothing.
        collate: Combines a list of items into a batch. None uses torch's `default_collate`.
        training: False for validation and test data.
        device: The device to put batches on.
        shuffle_buffer: For an iterable dataset: records shuffled at a time. None keeps its order.
        largest_batch: The most records in a micro-batch, for loaders that preallocate memory.
        lanes: For an iterable dataset: the lanes that this rank reads. None reads everything.
    """

    dataset: Any
    seed: int = 0
    augment: Augment = field(default_factory=Augment)
    collate: Callable[[list[Any]], Any] | None = None
    training: bool = True
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    shuffle_buffer: int | None = None
    largest_batch: int = 1024
    lanes: Lanes | None = None

    @cached_property
    def _unwrapped(self) -> tuple[Any, Ints | None]:
        return unwrapped(self.dataset)

    @cached_property
    def _generators(self) -> list[Any]:
        # An iterable draws as it is read, which is before its records have positions.
        dataset = None if is_iterable(self.dataset) else self.dataset
        return generators_in(dataset, self.augment, self.collate)

    @property
    def source(self) -> Any:
        """The dataset inside any Subset wrappers."""
        return self._unwrapped[0]

    def in_source(self, records: Ints) -> Ints:
        """Converts indices into `dataset` to indices into `source`."""
        subset = self._unwrapped[1]
        return records if subset is None else subset[records]

    def is_plain(self, *kinds: type) -> bool:
        """Whether the source is one of these classes, with `__getitem__` not overridden."""
        getter = getattr(type(self.source), "__getitem__", None)
        return any(getter is vars(kind)["__getitem__"] for kind in kinds)

    @cached_property
    def is_remote(self) -> bool:
        """Whether the dataset, or a part of it, is read from an object store."""
        return bool(find_inside(self.dataset, lambda each: isinstance(each, RemoteReader)))

    def read_ahead(self, micro_batch: MicroBatch) -> None:
        """Starts to fetch the records, if they are in an object store."""
        if isinstance(self.source, ImageFiles | TokenRows) and self.source.remote is not None:
            self.source.read_ahead(self.in_source(micro_batch.records))

    def reading_ahead(self, micro_batches: Iterable[MicroBatch]) -> Iterator[MicroBatch]:
        """The same micro-batches, each fetched from a store some time before it is given out."""
        if not self.is_remote:
            yield from micro_batches
            return
        waiting: deque[MicroBatch] = deque()
        for micro_batch in micro_batches:
            self.read_ahead(micro_batch)
            waiting.append(micro_batch)
            while sum(len(each.records) for each in waiting) - len(waiting[0].records) >= REQUESTS:
                yield waiting.popleft()
        yield from waiting

    def place(self, positions: range, batch_start: int) -> Place:
        return Place(self.seed, positions, batch_start, self.training)

    def read(self, micro_batch: MicroBatch, get: Callable[[int], Any] | None = None) -> Any:
        """Reads and augments the records one by one, and collates them on the CPU."""
        get, augment = get or self.item_to_augment, self.augment
        purpose = "record" if self.training else "validation record"
        items = []
        for position, record in zip(
            micro_batch.positions, micro_batch.records.tolist(), strict=True
        ):
            seed_globals(self.seed, purpose, position)
            seed_generators(self._generators, self.seed, purpose, position)
            try:
                item = get(record)
                own = item if type(item) is Bucket else [item]
                if type(augment) is not Augment:
                    place = self.place(range(position, position + 1), micro_batch.batch_start)
                    own = [augment.record(each, place) for each in own]
            except Exception as error:
                raise self.record_error(record, error) from error
            items += own
        return self._collated(items)

    @cached_property
    def item(self) -> Callable[[int], Any]:
        if self.augment.scales_images and self.is_plain(ArrayDataset, ImageFiles):
            return self._unscaled
        return self.dataset.__getitem__

    @cached_property
    def item_to_augment(self) -> Callable[[int], Any]:
        """As `item`, but a list of transforms gets a JPEG to decode only as far as it needs."""
        if type(self.image_augment) is Transforms and self.is_plain(ImageFiles):
            if type(self.source).unscaled is ImageFiles.unscaled:
                return self._undecoded
        return self.item

    @property
    def image_augment(self) -> Augment:
        """The augmentation without its mixup or cutmix wrapper, if it has one."""
        return self.augment.base if type(self.augment) is Mix else self.augment

    def deliver(self, batch: Any, micro_batch: MicroBatch, augmented: bool = False) -> Loaded:
        """Moves a collated micro-batch to the device, and augments it there.

        `augmented` says that the loader has done the work of `image_augment` itself.
        """
        if self.device.type != "cpu":
            batch = upload(batch, self.device)
        if augmented and type(self.augment) is not Mix:
            return micro_batch, batch
        place = self.place(micro_batch.positions, micro_batch.batch_start)
        if augmented and isinstance(self.augment, Mix):
            return micro_batch, self.augment.mix(batch, place)
        return micro_batch, self.augment.batch(batch, place)

    def record_error(self, record: int, error: Exception) -> Exception:
        name = f"{'training' if self.training else 'validation'} record {record}"
        if isinstance(error, UserError):
            return UserError(f"{name}: {error}")
        return RecordError(f"{name} raised {error!r}")

    def _unscaled(self, record: int) -> Any:
        return self.source.unscaled(int(self.in_source(record)))  # type: ignore[arg-type]

    def _undecoded(self, record: int) -> Any:
        return self.source.undecoded(int(self.in_source(record)))  # type: ignore[arg-type]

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
                "For images pick an augment (crop_flip; imagenet if they differ in size; "
                "transforms if they have masks); for anything else set dataset.collate."
            ) from error


def is_out_of_shared_memory(error: BaseException) -> bool:
    return any(sign in str(error) for sign in ("shared memory", "</torch_", "Bus error"))
