"""A pool of reusable batch buffers. Page faults on new memory cost more than filling it."""

import math
import weakref

import numpy as np
import torch


class Buffers:
    def __init__(self) -> None:
        self._free: list[np.ndarray] = []

    def floats(self, shape: tuple[int, ...]) -> torch.Tensor:
        """An uninitialized float32 tensor. Its memory is reused once it and its views are freed."""
        size = math.prod(shape)
        memory = self._free.pop() if self._free else None
        if memory is None or len(memory) < size:
            memory = np.empty(size, np.float32)
        view = memory[:size].reshape(shape)
        weakref.finalize(view, self._free.append, memory)
        return torch.from_numpy(view)
