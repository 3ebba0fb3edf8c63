"""Keeps the collectives inside modules in step when the ranks call different modules.

Calling a sharded block or a synced BatchNorm is a collective. So before each call the ranks vote,
on the host, on which module's turn it is.

In validation and in hooks they need not agree: a rank that wants another
module, or has nothing left to do, first takes part in the others' all-gather. So a rank may score
fewer batches, and rank 0 may draw samples alone.

In training they must agree. A vote for each block would hold the host back on many nodes, so once
two passes have called the same blocks, later ones follow that order, and vote only at its end.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from evenstep.distributed.ranks import Ranks
from evenstep.errors import SharedError

_DONE = -1
_OWN_STATISTICS = (
    "BatchNorm takes its statistics over the whole batch, so all ranks must run the same layers.\n"
    "Set micro_batch_size, without sync_batchnorm=true: each micro-batch then has its own."
)


@dataclass
class _Order:
    """The units that one phase's forward passes call."""

    earlier: list[int] | None = None  # in the pass before
    called: list[int] = field(default_factory=list)  # in this pass, so far
    is_steady: bool = False
    has_varied: bool = False
    backward: int = 0  # a hash of the BatchNorm calls that this pass's result depends on


class Turns:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.units: list[Any] = []  # the modules that `fully_shard` was applied to
        self.held: list[Any] = []  # those that this rank keeps unsharded for now
        self.forbids_blocks = False
        self._names: list[str] = []
        self._batch_norms: dict[int, Callable[[], object]] = {}
        self._orders: dict[object, _Order] = {}
        self._order: _Order | None = None  # during a forward pass of training

    def add(self, name: str, unit: Any, is_block: bool) -> None:
        if is_block:  # ahead of FSDP's own hook
            hook = torch.compiler.disable(partial(self._before_call, len(self.units)))
            unit.register_forward_pre_hook(hook, prepend=True)
        self.units.append(unit)
        self._names.append(name)

    def add_batch_norm(self, name: str, play_along: Callable[[], object]) -> int:
        """After the units. `play_along` takes part in its collective, with no record."""
        self._batch_norms[len(self._names)] = play_along
        self._names.append(name)
        return len(self._names) - 1

    def take(self, batch_norm: int) -> None:
        if self._order is not None:  # else the backward pass is recomputing it, as all ranks do
            self._agree_on(batch_norm, self._order)

    def hold(self, unit: Any) -> None:
        self._wait_for(self.units.index(unit))
        unit.unshard()
        self.held.append(unit)

    @contextmanager
    def in_lockstep(self, phase: object) -> Iterator[_Order]:
        """Around a forward pass of training."""
        self._order = order = self._orders.setdefault(phase, _Order())
        try:
            yield order
            self._wait_for(_DONE)
        finally:
            self._order = None
        order.has_varied |= order.earlier not in (None, order.called)
        order.is_steady = order.earlier is not None and not order.has_varied
        order.earlier, order.called = order.called, []

    @contextmanager
    def independently(self) -> Iterator[None]:
        """Every rank enters it, and leaves once all are done."""
        try:
            yield
        except Exception:
            for unit in self.units:  # the error may have come from inside a block
                if unit not in self.held:
                    unit.reshard()
            self._wait_for(_DONE)
            raise
        self._wait_for(_DONE)

    def _before_call(self, number: int, *_: Any) -> None:
        if self.forbids_blocks:
            raise SharedError(
                f"batch_loss calls {self._names[number]}, a block that FSDP shards.\nCall it in "
                "encode, or leave its class out of parallel.blocks."
            )
        self._wait_for(number)

    def _wait_for(self, wanted: int) -> None:
        if self._order is not None:
            self._agree_on(wanted, self._order)
            return
        while (highest := int(self.ranks.all_reduce_max([wanted])[0])) != wanted:
            self._play_along(highest)

    def _agree_on(self, wanted: int, order: _Order) -> None:
        place = len(order.called)
        order.called.append(wanted)
        if order.is_steady and order.earlier is not None:
            if wanted == order.earlier[place] != _DONE:
                return
            # The others may be following the order, and then vote only at its end.
            for number in order.earlier[place:-1]:
                self._play_along(number)
            order.is_steady = False
        mine = [wanted, place, order.backward * (wanted == _DONE)]
        votes = list(map(int, self.ranks.all_reduce_max([*mine, *(-each for each in mine)])))
        highest, lowest = votes[:3], [-each for each in votes[3:]]
        if highest == lowest:
            return
        if highest[:2] == lowest[:2]:
            raise SharedError(f"only some ranks' loss uses a BatchNorm's output. {_OWN_STATISTICS}")
        skipped = highest[0]
        if order.earlier and highest[1] != lowest[1] and order.earlier[lowest[1]] != _DONE:
            skipped = order.earlier[lowest[1]]
        cause = f"only some ranks call {self._names[skipped]} at this point of the step"
        if skipped in self._batch_norms:
            raise SharedError(f"{cause}. {_OWN_STATISTICS}")
        raise SharedError(
            f"{cause}, and FSDP needs them all to call the same blocks.\nSet parallel.blocks to "
            "the class of a module around it that always runs."
        )

    def _play_along(self, number: int) -> None:
        """Takes part in the all-gather of a unit that other ranks call."""
        if number in self._batch_norms:
            self._batch_norms[number]()
            return
        unit = self.units[number]
        unit.reshard()
        unit.unshard()
        if unit not in self.held:
            unit.reshard()
