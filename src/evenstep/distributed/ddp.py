"""`parallel=ddp` on several ranks: torch's DistributedDataParallel."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from evenstep.distributed.batch_norm import WholeBatchNorms, batch_norms
from evenstep.distributed.ranks import Ranks
from evenstep.distributed.strategy import NO_CONTEXT, Number, Reducer, Strategy, T
from evenstep.distributed.turns import Turns


class SeveralRanks(Strategy):
    """What DDP and FSDP share: BatchNorm over the whole batch, and passes in lockstep."""

    def __init__(self, ranks: Ranks, sync_batchnorm: bool) -> None:
        super().__init__(ranks)
        self.sync_batchnorm, self.turns = sync_batchnorm, Turns(ranks)
        self.norms: WholeBatchNorms | None = None

    def find_batch_norms(self, module: nn.Module) -> None:
        if self.sync_batchnorm and self.norms is None and (layers := batch_norms(module)):
            self.norms = WholeBatchNorms(layers, self.ranks, self.turns)
            self.passes_are_collective = True

    def syncing(self, is_padding: bool) -> AbstractContextManager[None]:
        return NO_CONTEXT if self.norms is None else self.norms.syncing(is_padding)

    def in_lockstep(self, phase: object, function: Callable[[], T]) -> T:
        if not self.passes_are_collective:
            return function()
        with self.turns.in_lockstep(phase) as order:
            result = function()
            if self.norms is not None:
                order.backward = self.norms.used_by(result)
        return result

    @contextmanager
    def on_whole_batch(self) -> Iterator[None]:
        was_on = self.norms is not None and self.norms.is_on
        self.turns.forbids_blocks = True
        if self.norms is not None:
            self.norms.is_on = False
        yield
        self.turns.forbids_blocks = False
        if self.norms is not None:
            self.norms.is_on = was_on


class DDP(SeveralRanks):
    def __init__(self, ranks: Ranks, sync_batchnorm: bool, find_unused_parameters: bool) -> None:
        super().__init__(ranks, sync_batchnorm)
        self.find_unused_parameters = find_unused_parameters

    def reducer(self, module: Any) -> Reducer:
        self.find_batch_norms(module)
        ddp = DistributedDataParallel(module, find_unused_parameters=self.find_unused_parameters)
        # DDP rebuilds its gradient buckets after its first step, which changes how sums round.
        # An empty step gets that done now, so that a resumed run rounds as the unbroken one does.
        ddp(module.idle)[0].backward()
        module.zero_grad()
        return _DDPReducer(ddp, self)


class AveragingReducer(Reducer):
    """For a wrapper that averages the gradients by itself. This adds up the losses."""

    def __init__(self, forward: Callable[..., Any], strategy: SeveralRanks) -> None:
        super().__init__(forward, strategy.ranks)
        self.divisor, self._pads = strategy.ranks.world_size, strategy.passes_are_collective

    def start(self, counts: Sequence[int]) -> int:
        passes = super().start(counts)
        return max(counts) if self._pads else passes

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
