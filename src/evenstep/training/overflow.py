"""Under fp16 a forward pass may overflow now and then. That step is skipped."""

import math
from collections.abc import Iterable

import torch
from torch import nn

from evenstep.distributed.buffers import BufferCopy
from evenstep.distributed.dtensors import local
from evenstep.distributed.parallel import Number


def undo_if_overflowed(
    loss: Number, buffers: BufferCopy, parameters: Iterable[nn.Parameter]
) -> None:
    """It reads nothing back to the host. `LossMeter` counts such steps later."""
    overflowed = ~torch.as_tensor(loss).isfinite()
    buffers.restore(only_if=overflowed)  # or one NaN would stay in BatchNorm's statistics for good
    # One gradient of NaN makes the scaler skip the step, even if all were finite.
    if (gradient := next((p.grad for p in parameters if p.grad is not None), None)) is not None:
        local(gradient).mul_(torch.where(overflowed, math.nan, 1.0))
