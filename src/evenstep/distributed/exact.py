"""`exact=true`: gradient accumulation whose bits do not depend on the number of ranks.

A step is defined as what one virtual rank for each micro-batch would compute, and the real ranks
only share that work out. Each backward pass is of a micro-batch's summed loss times 1 / B, into
gradients of its own. Those are added over a fixed tree (`distributed/tree.py`). The losses and
weights are added in the micro-batches' order. Every micro-batch starts from the step's buffers, and
those of micro-batch 0 are kept, as DDP does.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import distributed as dist
from torch import nn

from evenstep.containers import map_tensors, tensors_in
from evenstep.distributed.buffers import BufferCopy, sync_buffers
from evenstep.distributed.exchange import Gradients, Level, Route, make_buckets, make_levels
from evenstep.distributed.ranks import Ranks
from evenstep.distributed.strategy import Number, Reducer, Strategy
from evenstep.distributed.tree import Node, push, walk
from evenstep.errors import UserError
from evenstep.modules.blocks import Blocks
from evenstep.modules.roots import Roots, parameter_names


def shares_of(counts: Sequence[int]) -> list[range]:
    """The numbers of each rank's micro-batches, from how many each has."""
    return [range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(counts)])]


class Exact(Strategy):
    """With `is_exact_fsdp`, one rank computes what several would under `parallel=fsdp`."""

    seeds_the_optimizer = True  # since each rank's last micro-batch is another one

    def __init__(self, ranks: Ranks, is_exact_fsdp: bool) -> None:
        super().__init__(ranks)
        self.is_exact_fsdp = is_exact_fsdp

    def place(self, roots: Roots, blocks: Blocks) -> None:
        super().place(roots, blocks)
        self.levels = make_levels(self.ranks)
        if self.is_exact_fsdp:
            for parameter in parameter_names(roots):
                parameter.data = parameter.data.contiguous()
            for block in blocks.values():
                block.register_forward_pre_hook(_through_one_node, with_kwargs=True)

    def reducer(self, module: nn.Module) -> Reducer:
        for parameter in module.parameters() if self.ranks.world_size > 1 else ():
            dist.broadcast(first := parameter.detach().contiguous(), 0)
            parameter.detach().copy_(first)
        sync_buffers(module, self.ranks)
        return _ExactReducer(module, self.ranks, self.levels)


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: torch.Tensor) -> Any:
        return inputs

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return gradients


def _through_one_node(_block: nn.Module, *inputs: Any) -> Any:
    """As FSDP passes a block's inputs. It decides how the gradients of their uses are grouped."""
    found = [tensor for tensor in tensors_in(inputs) if tensor.requires_grad]
    if not (found and torch.is_grad_enabled()):
        return None
    passed = iter(_Identity.apply(*found))
    return map_tensors(inputs, lambda tensor: next(passed) if tensor.requires_grad else tensor)


def failed_allocations(device: torch.device) -> int:
    """How often the GPU has run out of memory, also where torch has caught the error itself."""
    if device.type != "cuda":
        return 0
    return torch.cuda.memory_stats_as_nested_dict(device)["num_ooms"]


class InOrder:
    """The losses and the buffers of one step, on a rank with the micro-batches `mine`."""

    def __init__(self, module: nn.Module, ranks: Ranks, mine: range, total: int) -> None:
        self.module, self.ranks, self.left = module, ranks, mine
        # Each rank fills in its own rows, so adding the tables up rounds nothing.
        self._table = torch.zeros(total, 2, dtype=torch.float64, device=ranks.device)
        self._first_buffers = self._kept_buffers = BufferCopy(module)
        self._failures = failed_allocations(ranks.device)
        self._works: list[Any] = []

    def after_forward(self, loss: torch.Tensor, weight: Number) -> None:
        self._first_buffers.check_shapes()
        if self.left:
            self._table[self.left[0], 0].add_(loss)
            self._table[self.left[0], 1].add_(weight)
            if self.left[0] == 0:
                self._kept_buffers = BufferCopy(self.module)

    def next_pass(self) -> None:
        self._first_buffers.restore()
        self.left = self.left[1:]

    def send(self) -> None:
        """After the last forward pass, so that it travels during the backward pass."""
        if self.ranks.world_size > 1:
            self._works = [
                dist.all_reduce(self._table, async_op=True),
                *self._kept_buffers.broadcast(),
            ]

    def finish(self) -> tuple[Number, Number]:
        if failed_allocations(self.ranks.device) != self._failures:
            raise UserError(
                "the GPU ran out of memory within a step, and torch went on, perhaps with a kernel "
                "that rounds otherwise. exact=true cannot then keep its bits.\nFree some memory, "
                "or set parallel.activation_checkpointing=true, and resume."
            )
        for work in self._works:
            work.wait()
        self._kept_buffers.restore()
        loss, weight = self._table.sum(0)
        return loss, weight


class _ExactReducer(Reducer):
    """It exchanges each bucket as soon as the last backward pass has filled it."""

    def __init__(self, module: nn.Module, ranks: Ranks, levels: list[Level]) -> None:
        super().__init__(module.forward, ranks)
        self.module, self.levels = module, levels
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self.buckets = make_buckets(trained, ranks.world_size)
        self.parameters = [each for bucket in self.buckets for each in bucket.parameters]
        self._route_of = cache(self._make_route)

    def _make_route(self, counts: tuple[int, ...]) -> tuple[Route, range]:
        shares, total = shares_of(counts), sum(counts)
        held = tuple(tuple(walk(share, total)[0]) for share in shares)
        return Route(self.levels, self.ranks.rank, held, total), shares[self.ranks.rank]

    def start(self, counts: Sequence[int]) -> int:
        self._route, self._mine = self._route_of(tuple(counts))
        self._in_order = InOrder(self.module, self.ranks, self._mine, self._route.total)
        self._stack: list[tuple[Node, Gradients]] = []
        self._flats: list[torch.Tensor] = []  # of the buckets that have been sent
        self._used: list[bool] = []  # for their parameters
        self._exchanges: list[Iterator[None]] = []  # those under way
        return len(self._mine)

    @contextmanager
    def accumulating(self, is_last: bool) -> Iterator[None]:
        with ExitStack() as self._during_backward:
            yield
        if not is_last:
            leaf = Node(self._in_order.left[0], 1)
            push(self._stack, leaf, _taken(self.parameters), self._route.total, _add)
            self._in_order.next_pass()

    def add_loss(self, loss: torch.Tensor, weight: Number, is_last: bool) -> None:
        self._in_order.after_forward(loss, weight)
        if is_last:
            self._in_order.send()
            if len(self.buckets) > 1:
                self._exchange_during_backward()

    def finish(self) -> tuple[Number, Number]:
        """A parameter that no micro-batch has used gets no gradient."""
        if not self._mine:
            self._in_order.send()
        while len(self._flats) < len(self.buckets):
            self._send_next()
        used = self.ranks.on_any_rank(self._used)
        totals = self._in_order.finish()
        while self._exchanges:
            self._advance()
        pairs = zip(self.buckets, self._flats, strict=True)
        gradients = [view for bucket, flat in pairs for view in bucket.views(flat)]
        for parameter, gradient, is_used in zip(self.parameters, gradients, used, strict=True):
            parameter.grad = gradient if is_used else None
        del self._in_order, self._flats  # which hold copies of the buffers, and the gradients
        return totals

    def _exchange_during_backward(self) -> None:
        missing = [set(bucket.parameters) for bucket in self.buckets]
        place = {each: number for number, bucket in enumerate(missing) for each in bucket}

        def on_gradient(parameter: nn.Parameter) -> None:
            if place[parameter] < len(self._flats):
                raise UserError(
                    "exact=true got a parameter's gradient in several parts, as with reentrant "
                    "checkpointing of shared layers.\nUse checkpoint(..., use_reentrant=False)."
                )
            missing[place[parameter]].discard(parameter)
            # In the buckets' order, whatever order the gradients come in on this rank.
            while len(self._flats) < len(missing) and not missing[len(self._flats)]:
                self._send_next()

        for parameter in self.parameters:
            hook = parameter.register_post_accumulate_grad_hook(on_gradient)
            self._during_backward.callback(hook.remove)

    @torch.no_grad()
    def _send_next(self) -> None:
        bucket, first = self.buckets[len(self._flats)], len(self._used)
        span = slice(first, first + len(bucket.parameters))
        stack = [(node, gradients[span]) for node, gradients in self._stack]
        for _, gradients in self._stack:  # so that they are freed once they are packed
            gradients[span] = [None] * len(bucket.parameters)
        if self._mine:
            push(stack, Node(self._mine[-1], 1), _taken(bucket.parameters), self._route.total, _add)
        sums = [gradients for _, gradients in stack]
        self._used += [any(s[n] is not None for s in sums) for n in range(len(bucket.parameters))]
        flats = [bucket.packed(gradients) for gradients in sums]
        self._flats.append(flats[0] if flats else bucket.empty().fill_(-0.0))
        self._exchanges.append(self._route.all_reduce(flats, self._flats[-1]))
        self._advance()

    def _advance(self) -> None:
        """The earlier buckets' collectives have had time to end, and their next ones start."""
        self._exchanges = [each for each in self._exchanges if next(each, True) is None]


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
