"""`exact=true`: gradient accumulation whose bits do not depend on the number of ranks.

A step is defined as what one virtual rank for each micro-batch would compute, and the real ranks
only share that work out. Each backward pass is of a micro-batch's summed loss times 1 / B, into
gradients of its own. Those are added over a fixed tree (`distributed/tree.py`). The losses and
weights are added in the micro-batches' order. Every micro-batch starts from the step's buffers, and
those of micro-batch 0 are kept, as DDP does.
"""

from collections.abc import Iterator
from contextlib import ExitStack

import torch
from torch import distributed as dist
from torch import nn

from evenstep.distributed.buffers import BufferCopy, sync_buffers
from evenstep.distributed.exchange import Exchange, Gradients, make_buckets
from evenstep.distributed.parallel import Number
from evenstep.distributed.ranks import Ranks
from evenstep.distributed.tree import Node, push, walk
from evenstep.errors import UserError
from evenstep.loaders.base import Loaded
from evenstep.rng import seed_globals
from evenstep.samplers.slicing import share
from evenstep.training.accumulation import constant, forward_purpose
from evenstep.training.gpu import failed_allocations
from evenstep.training.step_config import HALF_TYPES, StepConfig
from evenstep.training.task import Sums, TaskForward

Stack = list[tuple[Node, Gradients]]


def shares_of(records: int, micro_batch_size: int, world_size: int) -> list[range]:
    """The numbers of each rank's micro-batches."""
    numbers = range(-(-records // micro_batch_size))
    return [numbers[share(len(numbers), world_size, rank)] for rank in range(world_size)]


class ExactAccumulator:
    """For the parameters that require a gradient when it is made."""

    def __init__(
        self,
        module: TaskForward,
        scaler: torch.amp.GradScaler,
        config: StepConfig,
        ranks: Ranks,
        phase: str | None,
    ) -> None:
        self.module, self.scaler, self.config = module, scaler, config
        self.ranks, self.phase = ranks, phase
        trained = [each for each in module.parameters() if each.requires_grad]
        self.buckets = make_buckets(trained, ranks.world_size)
        self.parameters = [each for bucket in self.buckets for each in bucket.parameters]
        for parameter in module.parameters() if ranks.world_size > 1 else ():
            dist.broadcast(first := parameter.detach().contiguous(), 0)
            parameter.detach().copy_(first)
        sync_buffers(module, ranks)

    def backward(
        self, micro_batches: Iterator[Loaded], count: int, records: int
    ) -> tuple[Number, Number, list[Sums]]:
        ranks, config, device = self.ranks, self.config, self.ranks.device
        shares = [range(count)]
        if ranks.world_size > 1:
            shares = shares_of(records, config.micro_batch_size or records, ranks.world_size)
        mine, step = shares[ranks.rank], _Step(self, shares)
        # Each rank fills in its own rows, so adding the tables up rounds nothing.
        table = torch.zeros(step.total, 2, dtype=torch.float64, device=device)
        before, kept, all_sums = BufferCopy(self.module), None, []
        failures = failed_allocations(device)
        for number in mine:
            micro_batch, batch = next(micro_batches)
            seed_globals(
                config.seed, forward_purpose(self.phase), micro_batch.positions.start, device
            )
            with config.autocast(device):
                loss, weight, sums = self.module.forward([batch], self.phase)
            loss = loss.float() if loss.dtype in HALF_TYPES.values() else loss
            table[number, 0].add_(loss.detach())
            table[number, 1].add_(weight)
            all_sums += [sums] if sums else []
            if number == mine[-1]:
                step.start_sum(table)
            with step.exchanging() if number == mine[-1] else ExitStack():
                self.scaler.scale(loss).backward(constant(1 / records, loss.dtype, loss.device))
            before.check_shapes()
            if number != mine[-1]:
                push(step.stack, Node(number, 1), _taken(self.parameters), step.total, _add)
                kept = BufferCopy(self.module) if number == 0 else kept
                before.restore()
        if failed_allocations(device) != failures:
            raise UserError(
                "the GPU ran out of memory within a step, and torch went on, perhaps with a kernel "
                "that rounds otherwise. exact=true cannot then keep its bits.\nFree some memory, "
                "or set parallel.activation_checkpointing=true, and resume."
            )
        if not mine:
            self.scaler.scale(table)  # the scaler sets itself up at its first use
            step.start_sum(table)
        step.finish()
        (kept or BufferCopy(self.module)).restore_on_all_ranks(ranks)
        loss_sum, weight_sum = table.sum(0)
        return loss_sum, weight_sum, all_sums


class _Step:
    """Exchanges each bucket as soon as the rank's last backward pass has filled it."""

    def __init__(self, accumulator: ExactAccumulator, shares: list[range]) -> None:
        self.buckets, self.ranks = accumulator.buckets, accumulator.ranks
        self.parameters = accumulator.parameters
        self.total, self.mine = sum(map(len, shares)), shares[self.ranks.rank]
        self.nodes = [walk(each, self.total)[0] for each in shares]
        self.stack: Stack = []
        self._exchanges: list[Exchange] = []
        self._used: list[bool] = []  # for the parameters of the buckets that have been sent
        self._sum: dist.Work | None = None

    def start_sum(self, table: torch.Tensor) -> None:
        if self.ranks.world_size > 1:
            self._sum = dist.all_reduce(table, async_op=True)

    def exchanging(self) -> ExitStack:
        missing = [set(bucket.parameters) for bucket in self.buckets]
        place = {each: number for number, bucket in enumerate(missing) for each in bucket}

        def on_gradient(parameter: nn.Parameter) -> None:
            if place[parameter] < len(self._exchanges):
                raise UserError(
                    "exact=true got a parameter's gradient in several parts, as with reentrant "
                    "checkpointing of shared layers.\nUse checkpoint(..., use_reentrant=False)."
                )
            missing[place[parameter]].discard(parameter)
            # In the buckets' order, whatever order the gradients come in on this rank.
            while len(self._exchanges) < len(missing) and not missing[len(self._exchanges)]:
                self._send_next()

        hooks = ExitStack()
        for parameter in self.parameters:
            hooks.callback(parameter.register_post_accumulate_grad_hook(on_gradient).remove)
        return hooks

    def finish(self) -> None:
        """Leaves the step's gradients in the parameters. One that no micro-batch made is None."""
        while len(self._exchanges) < len(self.buckets):
            self._send_next()
        self._exchanges[-1].gather()
        used = self.ranks.all_reduce_max([*self._used])
        gradients = [each for exchange in self._exchanges for each in exchange.result()]
        for parameter, gradient, is_used in zip(self.parameters, gradients, used, strict=True):
            parameter.grad = gradient if is_used else None
        if self._sum is not None:
            self._sum.wait()

    @torch.no_grad()
    def _send_next(self) -> None:
        bucket, first = self.buckets[len(self._exchanges)], len(self._used)
        span = slice(first, first + len(bucket.parameters))
        stack = [(node, gradients[span]) for node, gradients in self.stack]
        for _, gradients in self.stack:  # so that they are freed once they are packed
            gradients[span] = [None] * len(bucket.parameters)
        if self.mine:
            push(stack, Node(self.mine[-1], 1), _taken(bucket.parameters), self.total, _add)
        sums = [gradients for _, gradients in stack]
        self._used += [any(s[n] is not None for s in sums) for n in range(len(bucket.parameters))]
        self._exchanges.append(Exchange(bucket, sums, self.nodes, self.total, self.ranks))
        if len(self._exchanges) > 1:  # the one before has had time to arrive
            self._exchanges[-2].gather()


def _taken(parameters: list[nn.Parameter]) -> Gradients:
    gradients = [each.grad for each in parameters]
    for each in parameters:
        each.grad = None
    if any(each is not None and each.is_sparse for each in gradients):
        raise UserError("exact=true cannot add up sparse gradients. Make them dense.")
    return gradients


def _add(left: Gradients, right: Gradients) -> Gradients:
    pairs = [(a, b) for a, b in zip(left, right, strict=True) if a is not None and b is not None]
    if pairs:
        torch._foreach_add_([a for a, _ in pairs], [b for _, b in pairs])
    return [b if a is None else a for a, b in zip(left, right, strict=True)]
