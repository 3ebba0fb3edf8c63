"""The training losses, which stay on the device until a log, validation or save needs them."""

import itertools
import math
from typing import Any

from evenstep.distributed.ranks import Ranks
from evenstep.distributed.strategy import Number
from evenstep.errors import SharedError
from evenstep.tracking.losses import History
from evenstep.training.task import Sums

_MOST_IN_A_ROW = 5


class Diverged(SharedError):
    def __init__(self, step: int, what: str) -> None:
        super().__init__(f"{what} at step {step}.")
        self.step = step


class LossMeter:
    """Every rank must call `add` and `read_back` at the same steps."""

    def __init__(self, ranks: Ranks, what: str, skips_overflows: bool) -> None:
        self.ranks, self.what, self.skips_overflows = ranks, what, skips_overflows
        # Steps with a loss that is not finite; not those that the scaler skips to find its scale.
        self.skipped = self.in_a_row = 0
        self.latest: tuple[Number, Number] = (math.nan, 1)  # the last step's loss and weight
        self.loss = self.weight = 0.0
        self.sums: dict[str, float] = {}
        self.grad_norm: Number | None = None  # of the latest step that measured it
        self._history: History = []  # read back, and not yet taken
        self._unread: list[tuple[int, Number, Number, list[tuple[int, Sums]]]] = []

    def add(self, step: int, loss: Number, weight: Number, sums: list[tuple[int, Sums]]) -> None:
        """`loss` and `weight` are of all ranks, and `sums` this rank's, by position."""
        self._unread.append((step, loss, weight, sums))
        self.latest = loss, weight
        # A run that hardly ever logs must neither pile these up nor train on NaN for days.
        if len(self._unread) >= 10_000:
            self.read_back()

    def read_back(self) -> None:
        """Copies the losses to the host, which waits for the device.

        It adds by step and then by micro-batch, so the totals depend neither on when it is called
        nor on which rank had a micro-batch.
        """
        unread, self._unread = self._unread, []
        for step, loss, weight, sums in unread:
            value, count = float(loss), float(weight)
            if count or value:
                is_finite = count and math.isfinite(value)
                self._history.append((step, value / count if is_finite else math.inf))
            if math.isfinite(value):
                self.loss += value
                self.weight += count
                self.in_a_row = 0
                continue
            if not self.skips_overflows:
                raise Diverged(step, f"{self.what} is {value}")
            self.skipped, self.in_a_row = self.skipped + 1, self.in_a_row + 1
            if self.in_a_row >= _MOST_IN_A_ROW:
                raise Diverged(
                    step, f"{self.what} is {value} for the {_MOST_IN_A_ROW}th step in a row"
                )
            sums.clear()
        if not unread or not self.ranks.all_reduce_max([any(each[3] for each in unread)])[0]:
            return
        mine = [
            [
                (position, name, float(value))
                for position, sums in each[3]
                for name, value in sums.items()
            ]
            for each in unread
        ]
        for of_step in zip(*self.ranks.all_gather(mine), strict=True):
            for _, name, value in sorted(itertools.chain(*of_step), key=lambda entry: entry[0]):
                self.sums[name] = self.sums.get(name, 0.0) + value

    def take_history(self) -> History:
        history, self._history = self._history, []
        return history

    def take_means(self) -> dict[str, float]:
        """The means since they were last taken, and the gradient's norm."""
        self.read_back()
        totals = {"loss": self.loss, **self.sums}
        means = {k: total / self.weight if self.weight else math.nan for k, total in totals.items()}
        if self.grad_norm is not None:
            means["grad_norm"] = float(self.grad_norm)
        self.loss, self.weight, self.sums, self.grad_norm = 0.0, 0.0, {}, None
        return means

    def state_dict(self) -> dict[str, Any]:
        """Call `read_back` first."""
        norm = None if self.grad_norm is None else float(self.grad_norm)
        return {"loss": self.loss, "weight": self.weight, "sums": self.sums, "grad_norm": norm}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loss, self.weight = state["loss"], state["weight"]
        self.sums, self.grad_norm = dict(state["sums"]), state["grad_norm"]
