"""A copy of a module's buffers, such as BatchNorm's statistics, made in a few operations."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import distributed as dist
from torch import nn

from evenstep.distributed.ranks import Ranks
from evenstep.errors import UserError


class BufferCopy:
    """It finds the buffers by name each time, since a module may replace one."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._shapes: dict[str, torch.Size] = {}
        self._names: dict[torch.dtype, list[str]] = defaultdict(list)
        for name, buffer in (buffers := self._buffers()).items():
            self._shapes[name] = buffer.shape
            self._names[buffer.dtype].append(name)
        self._flats = {dtype: _flat(names, buffers) for dtype, names in self._names.items()}

    def restore(self, only_if: torch.Tensor | None = None) -> None:
        """`only_if` is a flag on the device. It does nothing if a buffer has changed its shape."""
        buffers = self._buffers()
        if self._changed(buffers):
            return
        for dtype, names in self._names.items():
            flat = self._flats[dtype]
            if only_if is not None:
                flat = torch.where(only_if, flat, _flat(names, buffers))
            parts = flat.split([self._shapes[name].numel() for name in names])
            values = [part.view(self._shapes[n]) for n, part in zip(names, parts, strict=True)]
            torch._foreach_copy_([buffers[name].detach() for name in names], values)

    @contextmanager
    def put_back(self) -> Iterator[None]:
        """For a pass that is repeated: it sees these buffers, and leaves no trace in them."""
        now = BufferCopy(self.module)
        self.restore()
        try:
            yield
        finally:
            now.restore()

    def broadcast(self) -> list[Any]:
        """Starts to replace this copy with rank 0's. Wait for what it returns."""
        return [dist.broadcast(flat, 0, async_op=True) for flat in self._flats.values()]

    def check_shapes(self) -> None:
        if name := self._changed(self._buffers()):
            raise UserError(
                f"the buffer {name.removeprefix('model.')} appears or changes its shape in a "
                "forward pass, which exact=true cannot repeat on other ranks.\nGive it its full "
                "size in __init__."
            )

    def _buffers(self) -> dict[str, torch.Tensor]:
        """Sparse and expanded ones cannot be written to, and so are taken to be constant."""
        return {
            name: each
            for name, each in self.module.named_buffers()
            if each.layout == torch.strided and 0 not in each.stride()
        }

    def _changed(self, buffers: dict[str, torch.Tensor]) -> str | None:
        shapes = {name: each.shape for name, each in buffers.items()}
        return next(
            (n for n in shapes | self._shapes if shapes.get(n) != self._shapes.get(n)), None
        )


def sync_buffers(module: nn.Module, ranks: Ranks) -> None:
    """Gives every rank the buffers of rank 0. They travel flat, as NCCL takes no strided tensor."""
    if ranks.world_size > 1:
        for work in (buffers := BufferCopy(module)).broadcast():
            work.wait()
        buffers.restore()


def _flat(names: list[str], buffers: dict[str, torch.Tensor]) -> torch.Tensor:
    return torch.cat([buffers[name].detach().reshape(-1) for name in names])
