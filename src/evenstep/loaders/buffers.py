"""Memory for large batches that is used again, since fresh pages cost more than filling them."""

import math
import weakref

import numpy as np
import torch


class Buffers:
    def __init__(self) -> None:
        self._free: list[np.ndarray] = []

    def floats(self, shape: tuple[int, ...]) -> torch.Tensor:
        """Its memory comes back only when nothing refers to the tensor, or to a view of it."""
        size = math.prod(shape)
        memory = self._free.pop() if self._free else None
        if memory is None or len(memory) < size:
            memory = np.empty(size, np.float32)
        view = memory[:size].reshape(shape)
        weakref.finalize(view, self._free.append, memory)
        return torch.from_numpy(view)
