"""The `lr` group: the share of `optimizer.lr` that each step uses.

A curve is any callable from the step (1 for the first) to that share.
"""

import math
from collections.abc import Callable

from evenstep.clock.durations import DurationText, parse_duration
from evenstep.clock.plan import Plan
from evenstep.errors import require_at_least

Curve = Callable[[int], float]


def _half_cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


class Constant:
    """A linear warm-up that reaches the peak on its last step, and then the peak."""

    def __init__(self, plan: Plan, warmup: DurationText | None = None) -> None:
        self.total_steps = plan.total_steps
        self.warmup_steps = 0
        if warmup is not None:
            self.warmup_steps = plan.to_steps(parse_duration("lr.warmup", warmup))

    def __call__(self, step: int) -> float:
        return self.warming(step) if step <= self.warmup_steps else self.warm(step)

    def warming(self, step: int) -> float:
        return step / self.warmup_steps

    def warm(self, step: int) -> float:
        return 1.0


class Cosine(Constant):
    """Half a cosine from the peak to `final`, which is reached as the run ends."""

    def __init__(self, plan: Plan, warmup: DurationText | None = None, final: float = 0.0) -> None:
        super().__init__(plan, warmup)
        require_at_least("lr.final", final, 0)
        self.final = final

    def warm(self, step: int) -> float:
        progress = (step - 1 - self.warmup_steps) / (self.total_steps - self.warmup_steps)
        return _half_cosine(1.0, self.final, progress)


class OneCycle(Cosine):
    """Half a cosine up from `initial` during the warm-up, and half a cosine down to `final`."""

    def __init__(
        self,
        plan: Plan,
        warmup: DurationText | None = "30%",
        initial: float = 0.04,
        final: float = 0.0,
    ) -> None:
        super().__init__(plan, warmup, final)
        require_at_least("lr.initial", initial, 0)
        self.initial = initial

    def warming(self, step: int) -> float:
        return _half_cosine(self.initial, 1.0, (step - 1) / self.warmup_steps)


class Step(Constant):
    """Multiplies the rate by `factor` once each milestone has been reached."""

    def __init__(
        self,
        plan: Plan,
        milestones: list[DurationText],
        factor: float = 0.1,
        warmup: DurationText | None = None,
    ) -> None:
        super().__init__(plan, warmup)
        require_at_least("lr.factor", factor, 0)
        self.milestones = [plan.to_steps(parse_duration("lr.milestones", at)) for at in milestones]
        self.factor = factor

    def warm(self, step: int) -> float:
        return self.factor ** sum(step > milestone for milestone in self.milestones)
