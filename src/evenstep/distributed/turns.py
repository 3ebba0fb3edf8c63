"""Keeps FSDP's all-gathers in step when the ranks call different modules.

Calling a sharded module is a collective. So before each call the ranks vote, on the host, on which
module's turn it is. In training they must agree. In validation and in hooks they need not: a rank
that wants another module, or has nothing left to do, first takes part in the others' all-gather.
So a rank may score fewer batches, and rank 0 may draw samples alone.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from evenstep.distributed.ranks import Ranks
from evenstep.errors import SharedError

_DONE = -1


class Turns:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.units: list[Any] = []  # the modules that `fully_shard` was applied to
        self.held: list[Any] = []  # those that this rank keeps unsharded for now
        self._names: list[str] = []
        self._in_lockstep = False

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
    def in_lockstep(self) -> Iterator[None]:
        """Around a forward pass of training."""
        self._in_lockstep = True
        try:
            yield
            self._wait_for(_DONE)
        finally:
            self._in_lockstep = False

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
        while True:
            highest, lowest = map(int, self.ranks.all_reduce_max([wanted, -wanted]))
            if self._in_lockstep and highest != -lowest:
                raise SharedError(
                    f"only some ranks call {self._names[highest]} at this point of the step, and "
                    "FSDP needs them all to call the same blocks.\nSet parallel.blocks to the "
                    "class of a module around it that always runs."
                )
            if highest == wanted:
                return
            unit = self.units[highest]
            unit.reshard()
            unit.unshard()
            if unit not in self.held:
                unit.reshard()
