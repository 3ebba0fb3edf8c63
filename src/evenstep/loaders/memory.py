"""Array datasets, gathered and augmented a micro-batch at a time on the training device."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from evenstep.errors import UserError
from evenstep.keys import Ints
from evenstep.loaders.feed import Feed
from evenstep.samplers.stream import MicroBatch
from evenstep.sources.arrays import ArrayDataset, as_tensor

# Larger arrays stay on the host, and leave the GPU to the model.
_MOST_OF_GPU_MEMORY = 0.25


def obstacle(feed: Feed) -> str | None:
    """Why this loader cannot serve the feed, if it cannot."""
    dataset, _ = _unwrapped(feed.dataset)
    if type(dataset).__getitem__ not in (ArrayDataset.__getitem__, TensorDataset.__getitem__):
        return f"{type(dataset).__name__} is not a plain ArrayDataset or TensorDataset"
    if feed.collate is not None:
        return "dataset.collate needs single records"
    return None


class Memory:
    """`workers` is accepted so that a sweep over loaders can set it; there are none."""

    def __init__(self, feed: Feed, workers: int | None = None) -> None:
        if reason := obstacle(feed):
            raise UserError(f"loader=memory gathers from arrays, but {reason}.\nUse loader=workers.")
        self.feed = feed
        self.dataset, self.subset = _unwrapped(feed.dataset)
        pace = "a record" if feed.augment.per_record else "a batch"
        self.description = f"memory ({pace} at a time, no workers)"

    def batches(self, micro_batches: Iterable[MicroBatch]) -> Iterator[Any]:
        read = self.feed.read if self.feed.augment.per_record else self._gather
        for micro_batch in micro_batches:
            yield self.feed.deliver(read(micro_batch), micro_batch)

    def close(self) -> None:
        vars(self).pop("_columns", None)

    def _gather(self, micro_batch: MicroBatch) -> list[torch.Tensor]:
        records = micro_batch.records if self.subset is None else self.subset[micro_batch.records]
        columns = [_take(column, records, self.feed.device) for column in self._columns]
        if isinstance(self.dataset, ArrayDataset):
            return list(self.dataset.finish(*columns))
        return columns

    @cached_property
    def _columns(self) -> list[Any]:
        dataset, device = self.dataset, self.feed.device
        is_arrays = isinstance(dataset, ArrayDataset)
        columns = [dataset.x, dataset.targets] if is_arrays else list(dataset.tensors)
        if device.type != "cuda":
            return columns
        room = _MOST_OF_GPU_MEMORY * torch.cuda.get_device_properties(device).total_memory
        if sum(column.nbytes for column in columns) > room:
            return columns
        return [(as_tensor(column) if is_arrays else column).to(device) for column in columns]


def _take(column: np.ndarray | torch.Tensor, records: Ints, device: torch.device) -> torch.Tensor:
    if isinstance(column, np.ndarray):
        rows = as_tensor(column[records])
    else:
        rows = column[torch.from_numpy(records).to(column.device, non_blocking=True)]
    if device.type == "cuda" and not rows.is_cuda:
        rows = rows.pin_memory()
    return rows.to(device, non_blocking=device.type == "cuda")


def _unwrapped(dataset: Any) -> tuple[Any, Ints | None]:
    """The dataset under any Subsets, and which of its records they leave."""
    subset = None
    while type(dataset) is Subset:
        indices = np.asarray(dataset.indices, dtype=np.int64)
        dataset, subset = dataset.dataset, indices if subset is None else indices[subset]
    return dataset, subset
