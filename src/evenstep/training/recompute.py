"""Activation checkpointing: a block keeps only its inputs, and runs again in the backward pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from evenstep.distributed.buffers import BufferCopy


def recompute(block: nn.Module, device: torch.device) -> None:
    """It wraps the method and not the module, so that the weights keep their names."""
    block.forward = partial(_forward, block, block.forward, device)


def _forward(
    block: nn.Module,
    forward: Callable[..., Any],
    device: torch.device,
    /,
    *inputs: Any,
    **named: Any,
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs, **named)

    def call(_marker: torch.Tensor, *inputs: Any) -> Any:
        return forward(*inputs, **named)

    # torch repeats dropout's draws only on the devices of the tensors that it gets by position.
    marker = torch.empty(0, device=device)
    if next(block.buffers(), None) is None:
        return checkpoint(call, marker, *inputs, use_reentrant=False)
    eager: Any = torch.compiler.disable(checkpoint)  # torch.compile refuses these contexts
    return eager(call, marker, *inputs, use_reentrant=False, context_fn=partial(_contexts, block))


def _contexts(block: nn.Module) -> tuple[AbstractContextManager[None], ...]:
    """The second pass sees the buffers that the first saw, and BatchNorm counts the batch once."""
    return nullcontext(), BufferCopy(block).put_back()
