"""Array datasets, gathered and augmented a micro-batch at a time on the training device."""

import re
import weakref
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import TensorDataset

from evenstep.augment import CropFlip, Normalize
from evenstep.errors import UserError
from evenstep.loaders.base import Loaded, Loader
from evenstep.loaders.buffers import Buffers
from evenstep.loaders.feed import Feed
from evenstep.loaders.upload import upload
from evenstep.rng import Ints
from evenstep.samplers.stream import MicroBatch
from evenstep.sources.arrays import ArrayDataset, as_tensor, unit_range, widened
from evenstep.sources.text.token_rows import TokenRows

# Larger arrays stay on the host, and leave the GPU to the model.
_MAX_GPU_MEMORY_FRACTION = 0.25


def obstacle(feed: Feed) -> str | None:
    """Why `Memory` cannot load this feed, or None if it can."""
    if not feed.is_plain(ArrayDataset, TensorDataset, TokenRows):
        return f"{type(feed.source).__name__} is not a plain ArrayDataset or TensorDataset"
    if feed.collate is not None:
        return "dataset.collate needs single records"
    return None


class Memory(Loader):
    """Loads arrays, tensors or rows of tokens by indexing whole micro-batches, with no workers.

    Args:
        feed: The dataset, with its augmentation and device.
        workers: Ignored. It is accepted so that a sweep over loaders can set `loader.workers`.
    """

    def __init__(self, feed: Feed, workers: int | None = None) -> None:
        if reason := obstacle(feed):
            raise UserError(
                f"loader=memory gathers from arrays, but {reason}.\nUse loader=workers."
            )
        self.feed, self.dataset = feed, feed.source
        self._buffers = Buffers()
        unit = "a record" if feed.augment.per_record else "a batch"
        self.description = f"memory ({unit} at a time, no workers)"

    def batches(self, micro_batches: Iterable[MicroBatch]) -> Iterator[Loaded]:
        if self._is_fused():
            yield from map(self._fused, micro_batches)
            return
        read = self.feed.read if self.feed.augment.per_record else self._gather
        for micro_batch in self.feed.reading_ahead(micro_batches):
            yield self.feed.deliver(read(micro_batch), micro_batch)

    def close(self) -> None:
        vars(self).pop("_columns", None)

    def _is_fused(self) -> bool:
        has_images = isinstance(self.dataset, ArrayDataset) and self.dataset.holds_images
        is_known = type(self.feed.image_augment) in (Normalize, CropFlip)
        has_images = has_images and self.dataset.targets.ndim < 3  # masks go the checked way
        return has_images and is_known and self.feed.device.type == "cpu"

    def _fused(self, micro_batch: MicroBatch) -> Loaded:
        from evenstep.loaders.kernel import gather  # numba takes a moment to import

        feed, images = self.feed, self.dataset.x
        augment = cast(Normalize, feed.image_augment)
        records = feed.in_source(micro_batch.records)
        labels = widened(as_tensor(self.dataset.targets[records]))  # this checks the bounds too
        moves = augment.moves(feed.place(micro_batch.positions, micro_batch.batch_start))
        out = self._buffers.floats((len(records), *images.shape[1:]))
        gather(images, records, moves, augment.scaling(images.shape[1]), out.numpy())
        return feed.deliver([out, labels], micro_batch, augmented=True)

    def _gather(self, micro_batch: MicroBatch) -> Any:
        records = self.feed.in_source(micro_batch.records)
        if isinstance(self.dataset, TokenRows):
            return self.dataset.gather(records)
        columns = [_take(column, records, self.feed.device) for column in self._columns]
        if not isinstance(self.dataset, ArrayDataset):
            return columns
        x, y = self.dataset.widen(*columns)
        return [x if self.feed.augment.scales_images else unit_range(x), y]

    @cached_property
    def _columns(self) -> list[Any]:
        dataset, device = self.dataset, self.feed.device
        is_arrays = isinstance(dataset, ArrayDataset)
        columns = [dataset.x, dataset.targets] if is_arrays else list(dataset.tensors)
        if device.type != "cuda":
            return columns
        room = _MAX_GPU_MEMORY_FRACTION * torch.cuda.get_device_properties(device).total_memory
        # CUDA cannot index the wider unsigned types.
        is_unsigned = any(re.search("uint[136]", str(column.dtype)) for column in columns)
        if is_unsigned or sum(column.nbytes for column in columns) > room:
            return columns
        return [_uploaded(column, device) for column in columns]


# By the identity of the host's array: training and held-out validation share one copy.
_ON_DEVICE: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
_UPLOAD_BYTES = 2**26


def _uploaded(column: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    """In pieces, so that a memory-mapped file is never in RAM as a whole."""
    if isinstance(column, torch.Tensor):
        return column.to(device)
    if (found := _ON_DEVICE.get(id(column))) is None:
        found = torch.empty(column.shape, dtype=as_tensor(column[:1]).dtype, device=device)
        rows = max(1, _UPLOAD_BYTES // max(column[:1].nbytes, 1))
        for start in range(0, len(column), rows):
            found[start : start + rows] = as_tensor(column[start : start + rows])
        _ON_DEVICE[id(column)] = found
    return found


def _take(column: np.ndarray | torch.Tensor, records: Ints, device: torch.device) -> torch.Tensor:
    if isinstance(column, np.ndarray):
        rows = as_tensor(column[records])
        rows = rows if rows.dtype == torch.uint8 else widened(rows)
    else:
        rows = column[upload(torch.from_numpy(records), column.device)]
    return rows if device.type == "cpu" else upload(rows, device)
