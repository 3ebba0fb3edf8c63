"""How the ranks share one model: not at all on one rank, else through DDP or `fsdp.py`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from torch import distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from evenstep.distributed.ranks import Ranks

Number = torch.Tensor | float
_NO_CONTEXT = nullcontext()


class Parallel(Protocol):
    forward: Callable[..., Any]  # the module's. With an empty list it gives a loss of zero

    def start_step(self, count: int) -> int:
        """How many passes a rank with `count` micro-batches takes. The others wait for it."""
        return count or 1

    def gradient_sync(self, enabled: bool) -> AbstractContextManager[object]:
        """Around a forward and a backward pass: whether they end with the ranks' mean gradient."""

    def start_sum(self, loss: Number, weight: Number) -> Callable[[], tuple[Number, Number]]:
        """Starts to add both up over the ranks. The function that it returns waits for the sums."""


def parallelize(module: nn.Module, ranks: Ranks, find_unused_parameters: bool) -> Parallel:
    """For the parameters that require a gradient now."""
    if ranks.world_size == 1:
        return SingleRank(module)
    return DataParallel(module, ranks.device, find_unused_parameters)


class SingleRank(Parallel):
    def __init__(self, module: nn.Module) -> None:
        self.forward = module.forward

    def gradient_sync(self, enabled: bool) -> AbstractContextManager[object]:
        return _NO_CONTEXT

    def start_sum(self, loss: Number, weight: Number) -> Callable[[], tuple[Number, Number]]:
        return lambda: (loss, weight)


class DataParallel(Parallel):
    def __init__(self, module: nn.Module, device: torch.device, find_unused: bool) -> None:
        self.device = device
        self.ddp = DistributedDataParallel(module, find_unused_parameters=find_unused)
        self.forward = self.ddp
        # DDP rebuilds its gradient buckets after its first step, which changes how sums round.
        # An empty step gets that done now, so that a resumed run rounds as the unbroken one does.
        self.ddp([])[0].backward()
        module.zero_grad()

    def gradient_sync(self, enabled: bool) -> AbstractContextManager[object]:
        return _NO_CONTEXT if enabled else self.ddp.no_sync()

    def start_sum(self, loss: Number, weight: Number) -> Callable[[], tuple[Number, Number]]:
        return start_sum(loss, weight, self.device)


def start_sum(
    loss: Number, weight: Number, device: torch.device
) -> Callable[[], tuple[Number, Number]]:
    totals = torch.zeros(2, dtype=torch.float64, device=device)
    sums = totals[0].add_(loss), totals[1].add_(weight)
    all_reduce = dist.all_reduce(totals, async_op=True)

    def wait() -> tuple[Number, Number]:
        all_reduce.wait()
        return sums

    return wait
