"""An exponential moving average of the model's weights."""

import copy
from typing import Any

from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn


class EMA:
    """Parameters are averaged. Buffers are the model's own."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model, self._averaged = model, copy.deepcopy(model).requires_grad_(False)
        self._average: Any = get_ema_multi_avg_fn(decay)

    def update(self) -> None:
        self._average(list(self._averaged.parameters()), list(self.model.parameters()), None)

    def module(self) -> nn.Module:
        for averaged, current in zip(self._averaged.buffers(), self.model.buffers(), strict=True):
            averaged.copy_(current)
        return self._averaged

    def state_dict(self) -> dict[str, Any]:
        return self.module().state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._averaged.load_state_dict(state)
