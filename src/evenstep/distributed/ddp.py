"""`parallel=ddp` on several ranks: torch's DistributedDataParallel."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from evenstep.distributed.ranks import Ranks
from evenstep.distributed.strategy import NO_CONTEXT, Number, Reducer, Strategy


class DDP(Strategy):
    def __init__(self, ranks: Ranks, find_unused_parameters: bool) -> None:
        super().__init__(ranks)
        self.find_unused_parameters = find_unused_parameters

    def reducer(self, module: nn.Module) -> Reducer:
        ddp = DistributedDataParallel(module, find_unused_parameters=self.find_unused_parameters)
        # DDP rebuilds its gradient buckets after its first step, which changes how sums round.
        # An empty step gets that done now, so that a resumed run rounds as the unbroken one does.
        ddp([])[0].backward()
        module.zero_grad()
        return _DDPReducer(ddp, self.ranks)


class AveragingReducer(Reducer):
    """For a wrapper that averages the gradients by itself. This adds up the losses."""

    def __init__(self, forward: Callable[..., Any], ranks: Ranks) -> None:
        super().__init__(forward)
        self.ranks = ranks
        self.divisor = ranks.world_size

    def add_loss(self, loss: torch.Tensor, weight: Number, is_last: bool) -> None:
        super().add_loss(loss, weight, is_last)
        if is_last:  # the all-reduce overlaps the backward pass
            totals = torch.zeros(2, dtype=torch.float64, device=self.ranks.device)
            self.loss = totals[0].add_(self.loss)
            self.weight = totals[1].add_(self.weight)
            self._all_reduce: Any = dist.all_reduce(totals, async_op=True)

    def finish(self) -> tuple[Number, Number]:
        self._all_reduce.wait()
        return super().finish()


class _DDPReducer(AveragingReducer):
    forward: DistributedDataParallel

    def accumulating(self, is_last: bool) -> AbstractContextManager[object]:
        return NO_CONTEXT if is_last else self.forward.no_sync()
