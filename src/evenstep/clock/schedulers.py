"""Curves that torch's schedulers compute.

A scheduler drives a stand-in optimizer, and its rate divided by the peak is the curve. So it shapes
every optimizer and group, and a resume needs none of its state: it is stepped again from the start.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from evenstep.clock.durations import DurationText
from evenstep.clock.lr import Constant
from evenstep.clock.plan import Event, Plan
from evenstep.errors import UserError, require_at_least

_UNTOUCHED = 0.123456789  # the stand-in's momentum, unless the scheduler sets it


def _stand_in(lr: float) -> torch.optim.Optimizer:
    optimizer = torch.optim.SGD([torch.zeros(())], lr, momentum=_UNTOUCHED)
    optimizer.step()  # or a scheduler warns that it was stepped first
    return optimizer


class TorchScheduler:
    """`make` builds the scheduler for an optimizer. It is stepped whenever `event` fires."""

    def __init__(
        self, make: Callable[[torch.optim.Optimizer], Any], peak_lr: float, event: Event
    ) -> None:
        if peak_lr <= 0:
            raise UserError("a torch scheduler needs an optimizer.lr above 0.")
        self.make, self.peak_lr, self.event = make, peak_lr, event
        self._done = 0  # how often the scheduler has been stepped
        self._start()
        self.name, needed = type(self._scheduler).__name__, event.count_until(event.last_step - 1)
        if getattr(self._scheduler, "total_steps", needed) < needed:
            raise UserError(
                f"lr's {self.name} ends after {self._scheduler.total_steps:,} steps, but the run "
                f"steps it {needed:,} times.\nLeave total_steps out, and it follows the run."
            )

    def __call__(self, step: int) -> float:
        if (due := self.event.count_until(step - 1)) < self._done:
            self._done = 0
            self._start()
        for _ in range(due - self._done):
            self._scheduler.step()
        self._done = due
        return self._group["lr"] / self.peak_lr

    @property
    def momentum(self) -> float | None:
        """At the step that was last asked for, if the scheduler cycles it."""
        return None if self._group["momentum"] == _UNTOUCHED else self._group["momentum"]

    def _start(self) -> None:
        optimizer = _stand_in(self.peak_lr)
        self._scheduler, self._group = self.make(optimizer), optimizer.param_groups[0]


class Plateau(Constant):
    """Lowers the LR when `best.metric` stops improving, as torch's ReduceLROnPlateau does.

    Args:
        plan: The run's plan, which converts durations to steps.
        warmup: How long the linear warm-up lasts. None means no warm-up.
        factor: What the LR is multiplied by on a plateau.
        patience: How many validations may pass without an improvement.
        threshold: The relative change that counts as an improvement.
        cooldown: How many validations are ignored after a drop.
        final: The lowest LR, as a fraction of the peak.
    """

    def __init__(
        self,
        plan: Plan,
        warmup: DurationText | None = None,
        factor: float = 0.1,
        patience: int = 2,
        threshold: float = 1e-4,
        cooldown: int = 0,
        final: float = 0.0,
    ) -> None:
        super().__init__(plan, warmup)
        if not 0 < factor < 1:
            raise UserError(f"lr.factor={factor}, but it must be between 0 and 1.")
        counts = {"patience": patience, "threshold": threshold, "cooldown": cooldown}
        for key, value in (counts | {"final": final}).items():
            require_at_least(f"lr.{key}", value, 0)
        self.options: dict[str, Any] = counts | {"factor": factor, "min_lr": final, "eps": 0}
        self.peak_lr = 1.0  # what `min_lr` is relative to
        self.scores: list[float] = []  # all that the curve depends on, and a checkpoint keeps
        self._share = 1.0

    def follow(self, scores: list[float], mode: str) -> None:
        """Takes the scores of all validations so far, which are best at their `min` or `max`."""
        options: dict[str, Any] = {"mode": mode, **self.options}
        if options["mode"] != mode:
            raise UserError(f"lr.mode={options['mode']}, but best.metric is best at its {mode}.")
        scheduler = ReduceLROnPlateau(_stand_in(self.peak_lr), **options)
        for score in scores:
            scheduler.step(score)
        self.scores = scores
        self._share = scheduler.optimizer.param_groups[0]["lr"] / self.peak_lr

    def warm(self, step: int) -> float:
        return self._share
