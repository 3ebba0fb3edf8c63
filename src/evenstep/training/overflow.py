"""Under fp16 a pass may overflow now and then. That step is skipped."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from evenstep.distributed.buffers import BufferCopy
from evenstep.distributed.strategy import Number
from evenstep.dtensors import local


class Overflow(BaseException):
    """Ends a `train_step`. It is no Exception, so that the user's code lets it pass."""


def undo_if_overflowed(
    loss: Number, buffers: BufferCopy, parameters: Iterable[nn.Parameter]
) -> None:
    """It reads nothing back to the host. `LossMeter` counts such steps later."""
    overflowed = ~torch.as_tensor(loss).isfinite()
    buffers.restore(only_if=overflowed)  # or one NaN would stay in BatchNorm's statistics for good
    # One gradient of NaN makes the scaler skip the step, even if all were finite.
    if (gradient := next((p.grad for p in parameters if p.grad is not None), None)) is not None:
        local(gradient).mul_(torch.where(overflowed, math.nan, 1.0))


@contextmanager
def skipping_overflow(parameters: list[nn.Parameter]) -> Iterator[None]:
    """Around a `train_step`, which may have moved the weights by the time that it overflows."""
    before = [local(parameter).detach().clone() for parameter in parameters]
    try:
        yield
    except Overflow:
        for parameter, value in zip(parameters, before, strict=True):
            local(parameter).detach().copy_(value)
