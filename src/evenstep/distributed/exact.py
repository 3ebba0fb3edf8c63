"""`exact=true`: gradient accumulation whose bits do not depend on the number of ranks.

A step is defined as what one virtual rank for each micro-batch would compute, and the real ranks
only share that work out. Each backward pass is of a micro-batch's summed loss times 1 / B, into
gradients of its own. Those are added over a fixed tree (`distributed/tree.py`). The losses and
weights are added in the micro-batches' order. Every micro-batch starts from the step's buffers, and
those of micro-batch 0 are kept, as DDP does.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import distributed as dist
from torch import nn

from evenstep.distributed.buffers import BufferCopy, sync_buffers
from evenstep.distributed.exchange import Exchange, Gradients, make_buckets
from evenstep.distributed.ranks import Ranks
from evenstep.distributed.strategy import Number, Reducer, Strategy
from evenstep.distributed.tree import Node, push, walk
from evenstep.errors import UserError
from evenstep.samplers.slicing import share

Stack = list[tuple[Node, Gradients]]


def shares_of(records: int, micro_batch_size: int, world_size: int) -> list[range]:
    """The numbers of each rank's micro-batches."""
    numbers = range(-(-records // micro_batch_size))
    return [numbers[share(len(numbers), world_size, rank)] for rank in range(world_size)]


class Exact(Strategy):
    seeds_the_optimizer = True  # since each rank's last micro-batch is another one

    def __init__(self, ranks: Ranks, micro_batch_size: int) -> None:
        super().__init__(ranks)
        self.micro_batch_size = micro_batch_size

    def reducer(self, module: nn.Module) -> Reducer:
        for parameter in module.parameters() if self.ranks.world_size > 1 else ():
            dist.broadcast(first := parameter.detach().contiguous(), 0)
            parameter.detach().copy_(first)
        sync_buffers(module, self.ranks)
        return _ExactReducer(module, self.ranks, self.micro_batch_size)


def failed_allocations(device: torch.device) -> int:
    """How often the GPU has run out of memory, also where torch has caught the error itself."""
    if device.type != "cuda":
        return 0
    return torch.cuda.memory_stats_as_nested_dict(device)["num_ooms"]


class _ExactReducer(Reducer):
    def __init__(self, module: nn.Module, ranks: Ranks, micro_batch_size: int) -> None:
        super().__init__(module.forward)
        self.module, self.ranks, self.micro_batch_size = module, ranks, micro_batch_size
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self.buckets = make_buckets(trained, ranks.world_size)
        self.parameters = [each for bucket in self.buckets for each in bucket.parameters]

    def start(self, count: int, records: int) -> int:
        shares = [range(count)]
        if self.ranks.world_size > 1:
            shares = shares_of(records, self.micro_batch_size, self.ranks.world_size)
        self._sum = _TreeSum(self, shares)
        self._number = self._sum.mine.start  # of the micro-batch under way
        # Each rank fills in its own rows, so adding the tables up rounds nothing.
        self._table = torch.zeros(self._sum.total, 2, dtype=torch.float64, device=self.ranks.device)
        self._first_buffers = BufferCopy(self.module)
        self._kept_buffers: BufferCopy | None = None
        self._failures = failed_allocations(self.ranks.device)
        return count

    @contextmanager
    def accumulating(self, is_last: bool) -> Iterator[None]:
        with ExitStack() as self._during_backward:
            yield
        self._first_buffers.check_shapes()
        if not is_last:
            leaf = Node(self._number, 1)
            push(self._sum.stack, leaf, _taken(self.parameters), self._sum.total, _add)
            if self._number == 0:
                self._kept_buffers = BufferCopy(self.module)
            self._first_buffers.restore()
        self._number += 1

    def add_loss(self, loss: torch.Tensor, weight: Number, is_last: bool) -> None:
        self._table[self._number, 0].add_(loss)
        self._table[self._number, 1].add_(weight)
        if is_last:
            self._sum.start_sum(self._table)
            self._during_backward.enter_context(self._sum.exchanging())

    def finish(self) -> tuple[Number, Number]:
        if failed_allocations(self.ranks.device) != self._failures:
            raise UserError(
                "the GPU ran out of memory within a step, and torch went on, perhaps with a kernel "
                "that rounds otherwise. exact=true cannot then keep its bits.\nFree some memory, "
                "or set parallel.activation_checkpointing=true, and resume."
            )
        if not self._sum.mine:
            self._sum.start_sum(self._table)
        self._sum.finish()
        (self._kept_buffers or BufferCopy(self.module)).restore_on_all_ranks(self.ranks)
        del self._sum, self._first_buffers  # which hold copies of the gradients and the buffers
        loss, weight = self._table.sum(0)
        return loss, weight


class _TreeSum:
    """Of one step. It exchanges each bucket as soon as the last backward pass has filled it."""

    def __init__(self, reducer: _ExactReducer, shares: list[range]) -> None:
        self.buckets, self.ranks = reducer.buckets, reducer.ranks
        self.parameters = reducer.parameters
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
