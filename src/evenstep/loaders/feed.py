"""What every loader is given, and the plain way to read it that the faster ones must match."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Protocol

import torch
from torch.utils.data import default_collate

from evenstep.augment import Augment, Place
from evenstep.errors import UserError
from evenstep.keys import seed_globals
from evenstep.samplers.stream import MicroBatch


class Loader(Protocol):
    description: str

    def batches(self, micro_batches: Iterable[MicroBatch]) -> Iterator[Any]:
        """One batch on the device for each micro-batch, in order."""

    def close(self) -> None: ...


class RecordError(Exception):
    """The dataset or the augmentation raised on a record."""


@dataclasses.dataclass(frozen=True)
class Feed:
    dataset: Any
    seed: int = 0
    augment: Augment = dataclasses.field(default_factory=Augment)
    collate: Callable[[list[Any]], Any] | None = None
    training: bool = True
    device: torch.device = dataclasses.field(default_factory=lambda: torch.device("cpu"))

    def place(self, positions: range, batch_start: int) -> Place:
        return Place(self.seed, positions, batch_start, self.training)

    def read(self, micro_batch: MicroBatch) -> Any:
        """A collated micro-batch on the CPU, a record at a time."""
        pairs = zip(micro_batch.positions, micro_batch.records.tolist(), strict=True)
        items = [self._item(position, record, micro_batch) for position, record in pairs]
        if self.collate is not None:
            return self.collate(items)
        try:
            return default_collate(items)
        except (RuntimeError, TypeError) as error:
            raise UserError(
                f"the dataset's items cannot be stacked into a batch: {error}\n"
                "For images pick an augment (crop_flip, or imagenet if they differ in size); "
                "for anything else set dataset.collate."
            ) from error

    def deliver(self, batch: Any, micro_batch: MicroBatch) -> Any:
        """Moves a collated micro-batch to the device, and augments it there."""
        place = self.place(micro_batch.positions, micro_batch.batch_start)
        if self.device.type != "cpu":
            batch = to_device(batch, self.device)
        return self.augment.batch(batch, place)

    def _item(self, position: int, record: int, micro_batch: MicroBatch) -> Any:
        seed_globals(self.seed, "record" if self.training else "validation record", position)
        place = self.place(range(position, position + 1), micro_batch.batch_start)
        try:
            return self.augment.record(self.dataset[record], place)
        except UserError as error:
            raise UserError(f"{self._name(record)}: {error}") from error
        except Exception as error:
            raise RecordError(f"{self._name(record)} raised {error!r}") from error

    def _name(self, record: int) -> str:
        return f"{'training' if self.training else 'validation'} record {record}"


def to_device(batch: Any, device: torch.device) -> Any:
    """Moves every tensor, and anything else with a `to`, and keeps the containers' types."""
    if isinstance(batch, torch.Tensor):
        return batch.to(device, non_blocking=True)
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, Mapping):
        moved = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        moved.update({key: to_device(value, device) for key, value in batch.items()})
        return moved
    if isinstance(batch, tuple | list):
        return getattr(batch, "_make", type(batch))(to_device(value, device) for value in batch)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        names = [field.name for field in dataclasses.fields(batch) if field.init]
        fields = {name: to_device(getattr(batch, name), device) for name in names}
        return dataclasses.replace(batch, **fields)
    return batch
