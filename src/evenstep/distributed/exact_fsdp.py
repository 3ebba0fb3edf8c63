"""`exact=true` under `parallel=fsdp`: the tree of `distributed/exact.py`, on slices.

The micro-batches are dealt to the ranks in turn, so each pass yields the tree's next few leaves.
In place of FSDP's reduce-scatter, a rank gets its slice of each, and adds them in the tree's order.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import distributed as dist
from torch import nn

from evenstep.distributed.exact import InOrder
from evenstep.distributed.exchange import Route, make_levels
from evenstep.distributed.fsdp import FSDP, ShardedReducer
from evenstep.distributed.strategy import Number, Reducer
from evenstep.distributed.tree import Node, add_rows, push
from evenstep.errors import SharedError


class ExactFSDP(FSDP):
    seeds_the_optimizer = is_exact_fsdp = True

    def _make_reducer(self, module: nn.Module) -> Reducer:
        return _ExactShardedReducer(self, module)


class _ExactShardedReducer(ShardedReducer):
    def __init__(self, strategy: FSDP, module: nn.Module) -> None:
        super().__init__(strategy, module)
        self.divisor, self.levels = 1, make_levels(self.ranks)
        self._route_of = cache(self._make_route)
        for unit in self.units:
            unit.set_custom_reduce_scatter(_ReduceScatter(self))
            unit.set_force_sum_reduction_for_comms(True)
            unit.set_gradient_divide_factor(1)

    def _make_route(self, first: int, total: int) -> Route:
        leaves = range(first, first + self.ranks.world_size)
        held = tuple((Node(leaf, 1),) if leaf < total else () for leaf in leaves)
        return Route(self.levels, self.ranks.rank, held, total)

    def start(self, counts: Sequence[int]) -> int:
        passes = super().start(counts)
        self._total, self._first = sum(counts), 0  # the first leaf of the pass under way
        mine = range(self.ranks.rank, self._total, self.ranks.world_size)
        self._in_order = InOrder(self.module, self.ranks, mine, self._total)
        # FSDP reduces a block once for each call of it, so each call has a tree of its own.
        self._stacks: dict[Any, list[tuple[Node, torch.Tensor]]] = defaultdict(list)
        self._of_scalars: dict[int, torch.Tensor] = {}
        return passes

    @contextmanager
    def accumulating(self, is_last: bool) -> Iterator[None]:
        self._calls, self._is_last = Counter[object](), is_last
        with super().accumulating(is_last):
            yield
        if self._first == 0:
            self._first_calls = self._calls
        elif self._calls != self._first_calls:
            raise SharedError(
                "the micro-batches of a step call different blocks, which exact=true cannot add "
                "up under FSDP.\nSet parallel.blocks to the class of a module that always runs."
            )
        if scalars := self.trained_scalars():
            self._of_scalars[self._first + self.ranks.rank] = self.take_gradients(scalars)
        self._first += self.ranks.world_size
        if not is_last:
            self._in_order.next_pass()

    def add_loss(self, loss: torch.Tensor, weight: Number, is_last: bool) -> None:
        self._in_order.after_forward(loss, weight)
        if is_last:
            self._in_order.send()

    def reduce_scatter(self, unit: object, own: torch.Tensor, whole: torch.Tensor) -> None:
        """FSDP adds `own` to the gradient, so that is -0.0 until the tree is finished."""
        self._calls[unit] += 1
        key = unit, self._calls[unit]
        route = self._route_of(self._first, self._total)
        for node, part in _result(route.reduce_scatter([] if self._is_padding else [whole], whole)):
            push(self._stacks[key], node, part, self._total, torch.Tensor.add)
        if self._is_last:
            own.copy_(self._stacks.pop(key)[0][1])
        else:
            own.fill_(-0.0)

    def finish(self) -> tuple[Number, Number]:
        if scalars := self.trained_scalars():
            self.give_gradients(scalars, self._sum_of_scalars())
        self.drop_unused_gradients()
        return self._in_order.finish()

    def _sum_of_scalars(self) -> torch.Tensor:
        like = self._of_scalars[self.ranks.rank]
        leaves = like.new_full((self._first, len(like)), -0.0)
        for leaf, gradients in self._of_scalars.items():
            leaves[leaf] = gradients
        dist.all_reduce(leaves)  # which rounds nothing, as each row is one rank's
        stack: list[tuple[Node, torch.Tensor]] = []
        nodes = tuple(Node(leaf, 1) for leaf in range(self._total))
        add_rows(stack, nodes, leaves[: self._total], self._total)
        return stack[0][1]


class _ReduceScatter:
    """What FSDP asks of a custom collective."""

    def __init__(self, reducer: _ExactShardedReducer) -> None:
        self.reducer = reducer

    def allocate(self, size: Sequence[int], **options: Any) -> torch.Tensor:
        return torch.empty(size, **options)

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **_: Any) -> None:
        self.reducer.reduce_scatter(self, output_tensor, input_tensor)


def _result(exchange: Iterator[None]) -> Any:
    try:
        while True:
            next(exchange)
    except StopIteration as stop:
        return stop.value
