"""Datasets held in arrays, from which a loader can index a whole batch at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from evenstep.errors import UserError


def unit_range(images: torch.Tensor) -> torch.Tensor:
    """uint8 pixels as floats from 0 to 1. Other types are left alone."""
    if images.dtype != torch.uint8:
        return images
    # By a Python number, CUDA would multiply by the reciprocal, and differ from a CPU's last bit.
    return images.float().div_(255 if images.is_cpu else images.new_full((), 255))


class ArrayDataset(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """A dataset of `(x[i], y[i])` pairs, from NumPy arrays or tensors.

    uint8 images (NHW, NHWC or NCHW) are stored as they are and come out as floats from 0 to 1,
    channels first. Other floats come out as float32, and integers as int64.

    Args:
        x: The inputs, one per record.
        y: The labels or targets, one per record.
        classes: The class names in label order, if there are any.
    """

    def __init__(self, x: Any, y: Any, classes: Sequence[str] | None = None) -> None:
        self.x, self.targets = np.asarray(x), np.asarray(y)
        if len(self.x) != len(self.targets):
            raise UserError(f"x has {len(self.x)} records but y has {len(self.targets)}.")
        self.holds_images = self.x.dtype == np.uint8 and self.x.ndim in (3, 4)
        if self.holds_images:
            self.x = _channels_first(self.x)
        self.classes = classes
        self.groups: np.ndarray | None = None
        self.plan_notes: list[str] = []

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, record: int) -> tuple[torch.Tensor, torch.Tensor]:
        x, y = self.unscaled(record)
        return unit_range(x), y

    def unscaled(self, record: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The item with its image still uint8, for an augmentation that scales it itself."""
        x, y = as_tensor(np.array(self.x[record])), as_tensor(np.array(self.targets[record]))
        return self.widen(x, y)

    def widen(self, x: torch.Tensor, y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Casts a record or a batch to float32 or int64. Images stay uint8."""
        return x if self.holds_images else widened(x), widened(y)


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """Copies only what torch cannot share: read-only, strided or byte-swapped memory."""
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def widened(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == torch.bool:
        return tensor
    return tensor.float() if tensor.is_floating_point() else tensor.long()


def _channels_first(images: np.ndarray) -> np.ndarray:
    if images.ndim == 3:
        return images[:, None]
    if images.shape[1] > images.shape[3]:  # the shorter of the two axes is the channels
        return images.transpose(0, 3, 1, 2)
    return images
