"""Under fp16 a forward pass may overflow now and then. That step is skipped."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from evenstep.distributed.parallel import Number
from evenstep.training.loss_meter import Diverged

MAX_IN_A_ROW = 5


class OverflowGuard:
    """Looks only at the loss, so the steps that the scaler skips to find its scale do not count."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.skipped = self._in_a_row = 0

    def before_step(self) -> None:
        """Keeps the buffers, or one NaN would stay in BatchNorm's statistics for good."""
        self._buffers = [each for each in self.module.buffers() if each.is_floating_point()]
        self._shapes = [each.shape for each in self._buffers]
        if self._buffers:
            self._values = torch.cat([each.detach().flatten() for each in self._buffers])

    def skips(self, step: int, loss: Number, parameters: Iterable[nn.Parameter]) -> bool:
        """Reads the loss back, as the scaler does with its own check at every step."""
        if math.isfinite(value := float(loss)):
            self._in_a_row = 0
            return False
        self.skipped, self._in_a_row = self.skipped + 1, self._in_a_row + 1
        if self._in_a_row >= MAX_IN_A_ROW:
            raise Diverged(step, f"the loss is {value} for the {MAX_IN_A_ROW}th step in a row")
        if self._buffers:
            values = self._values.split([shape.numel() for shape in self._shapes])
            for buffer, shape, kept in zip(self._buffers, self._shapes, values, strict=True):
                if buffer.shape == shape:
                    buffer.detach().copy_(kept.view(shape))
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad.mul_(math.nan)  # the scaler then skips, even if they were finite
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"skipped": self.skipped, "in_a_row": self._in_a_row}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skipped, self._in_a_row = state["skipped"], state["in_a_row"]
