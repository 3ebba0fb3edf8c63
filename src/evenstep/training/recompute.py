"""Activation checkpointing: a block keeps only its inputs, and runs again in the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from evenstep.distributed.buffers import BufferCopy


def recompute(block: nn.Module) -> None:
    """It wraps the method and not the module, so that the weights keep their names."""
    block.forward = partial(_forward, block, block.forward)


def _forward(block: nn.Module, forward: Callable[..., Any], /, *inputs: Any, **named: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs, **named)
    if next(block.buffers(), None) is None:
        return checkpoint(partial(forward, **named), *inputs, use_reentrant=False)
    eager: Any = torch.compiler.disable(checkpoint)  # torch.compile refuses these contexts
    contexts = partial(_contexts, block)
    return eager(partial(forward, **named), *inputs, use_reentrant=False, context_fn=contexts)


def _contexts(block: nn.Module) -> tuple[AbstractContextManager[None], ...]:
    """The second pass sees the buffers that the first saw, and BatchNorm counts the batch once."""
    before = BufferCopy(block)

    @contextmanager
    def again() -> Iterator[None]:
        now = BufferCopy(block)
        before.restore()
        try:
            yield
        finally:
            now.restore()

    return nullcontext(), again()
