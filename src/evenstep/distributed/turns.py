"""Keeps FSDP's all-gathers in step when the ranks call different modules.

Calling a sharded module is a collective. So before each call the ranks vote, on the host, on which
module's turn it is. In validation and in hooks they need not agree: a rank that wants another
module, or has nothing left to do, first takes part in the others' all-gather. So a rank may score
fewer batches, and rank 0 may draw samples alone.

In training they must agree. A vote for each block would hold the host back on many nodes, so once
two passes have called the same blocks, later ones follow that order, and vote only at its end.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from evenstep.distributed.ranks import Ranks
from evenstep.errors import SharedError

_DONE = -1


@dataclass
class _Order:
    """The units that one phase's forward passes call."""

    earlier: list[int] | None = None  # in the pass before
    called: list[int] = field(default_factory=list)  # in this pass, so far
    is_steady: bool = False
    has_varied: bool = False


class Turns:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.units: list[Any] = []  # the modules that `fully_shard` was applied to
        self.held: list[Any] = []  # those that this rank keeps unsharded for now
        self._names: list[str] = []
        self._orders: dict[str | None, _Order] = {}
        self._order: _Order | None = None  # during a forward pass of training

    def add(self, name: str, unit: Any, is_block: bool) -> None:
        if is_block:  # ahead of FSDP's own hook
            hook = torch.compiler.disable(partial(self._before_call, len(self.units)))
            unit.register_forward_pre_hook(hook, prepend=True)
        self.units.append(unit)
        self._names.append(name)

    def hold(self, unit: Any) -> None:
        self._wait_for(self.units.index(unit))
        unit.unshard()
        self.held.append(unit)

    @contextmanager
    def in_lockstep(self, phase: str | None) -> Iterator[None]:
        """Around a forward pass of training."""
        self._order = order = self._orders.setdefault(phase, _Order())
        try:
            yield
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
        votes = list(map(int, self.ranks.all_reduce_max([wanted, -wanted, place, -place])))
        highest, lowest, latest, earliest = votes[0], -votes[1], votes[2], -votes[3]
        if (highest, latest) != (lowest, earliest):
            skipped = order.earlier[earliest] if order.earlier and latest != earliest else highest
            raise SharedError(
                f"only some ranks call {self._names[skipped]} at this point of the step, and FSDP "
                "needs them all to call the same blocks.\nSet parallel.blocks to the class of a "
                "module around it that always runs."
            )

    def _play_along(self, number: int) -> None:
        """Takes part in the all-gather of a unit that other ranks call."""
        unit = self.units[number]
        unit.reshard()
        unit.unshard()
        if unit not in self.held:
            unit.reshard()
