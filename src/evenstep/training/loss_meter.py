"""The training losses, which stay on the device until a log, validation or save needs them."""

import math
from typing import Any

from evenstep.distributed.parallel import Number
from evenstep.errors import SharedError


class Diverged(SharedError):
    def __init__(self, step: int, what: str) -> None:
        super().__init__(f"{what} at step {step}.")
        self.step = step


class LossMeter:
    def __init__(self) -> None:
        self.loss = self.weight = 0.0
        self._unread: list[tuple[int, Number, Number]] = []

    def add(self, step: int, loss: Number, weight: Number) -> None:
        self._unread.append((step, loss, weight))
        # A run that hardly ever logs must neither pile these up nor train on NaN for days.
        if len(self._unread) >= 10_000:
            self.read_back()

    def read_back(self) -> None:
        """Copies the losses to the host, which waits for the device.

        The sums do not depend on when it is called.
        """
        unread, self._unread = self._unread, []
        for step, loss, weight in unread:
            if not math.isfinite(value := float(loss)):
                raise Diverged(step, f"the loss is {value}")
            self.loss += value
            self.weight += float(weight)

    def take_mean(self) -> float:
        """The mean since it was last taken."""
        self.read_back()
        mean = self.loss / self.weight if self.weight else math.nan
        self.loss = self.weight = 0.0
        return mean

    def state_dict(self) -> dict[str, Any]:
        self.read_back()
        return {"loss": self.loss, "weight": self.weight}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loss, self.weight = state["loss"], state["weight"]
