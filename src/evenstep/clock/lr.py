"""The `lr` group: learning-rate schedules.

A curve is any callable that maps the step (1 for the first) to a multiplier of `optimizer.lr`.
"""

import math
from collections.abc import Callable
from typing import Literal

from evenstep.clock.durations import DurationText, parse_duration
from evenstep.clock.plan import Plan
from evenstep.errors import require_at_least

Curve = Callable[[int], float]


def _half_cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


class Constant:
    """A linear warm-up that reaches the peak LR on its last step, then a constant LR.

    Args:
        plan: The run's plan, which converts durations to steps.
        warmup: How long the linear warm-up lasts. None means no warm-up.
    """

    def __init__(self, plan: Plan, warmup: DurationText | None = None) -> None:
        self.total_steps = plan.total_steps
        self.warmup_steps = 0
        if warmup is not None:
            self.warmup_steps = plan.to_steps(parse_duration("lr.warmup", warmup))

    def __call__(self, step: int) -> float:
        return self.warming(step) if step <= self.warmup_steps else self.warm(step)

    def warming(self, step: int) -> float:
        """The multiplier during the warm-up."""
        return step / self.warmup_steps

    def warm(self, step: int) -> float:
        """The multiplier after the warm-up."""
        return 1.0


class Cosine(Constant):
    """A linear warm-up, then cosine decay from the peak LR until the end of the run.

    Args:
        plan: The run's plan, which converts durations to steps.
        warmup: How long the linear warm-up lasts. None means no warm-up.
        final: The LR at the end of the run, as a fraction of the peak.
    """

    def __init__(self, plan: Plan, warmup: DurationText | None = None, final: float = 0.0) -> None:
        super().__init__(plan, warmup)
        require_at_least("lr.final", final, 0)
        self.final = final

    def warm(self, step: int) -> float:
        progress = (step - 1 - self.warmup_steps) / (self.total_steps - self.warmup_steps)
        return _half_cosine(1.0, self.final, progress)


class OneCycle(Cosine):
    """The one-cycle policy: a cosine rise to the peak LR, then cosine decay.

    Args:
        plan: The run's plan, which converts durations to steps.
        warmup: How long the rise lasts. None starts at the peak.
        initial: The LR of the first step, as a fraction of the peak.
        final: The LR at the end of the run, as a fraction of the peak.
    """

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
    """Step decay, like torch's MultiStepLR.

    Args:
        plan: The run's plan, which converts durations to steps.
        milestones: The durations, from the start of the run, after which the LR drops.
        factor: What the LR is multiplied by at each milestone.
        warmup: How long the linear warm-up lasts. None means no warm-up.
    """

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


class WSD(Constant):
    """Warm-up, a stable stretch at the peak LR, and a decay at the end of the run.

    Args:
        plan: The run's plan, which converts durations to steps.
        warmup: How long the linear warm-up lasts. None means no warm-up.
        decay: How long the decay lasts.
        final: The LR at the end of the run, as a fraction of the peak.
        shape: The decay's shape. `sqrt` is 1 minus the square root of its progress.
    """

    def __init__(
        self,
        plan: Plan,
        warmup: DurationText | None = None,
        decay: DurationText = "20%",
        final: float = 0.0,
        shape: Literal["linear", "cosine", "sqrt"] = "linear",
    ) -> None:
        super().__init__(plan, warmup)
        require_at_least("lr.final", final, 0)
        self.decay_steps = plan.to_last_steps(parse_duration("lr.decay", decay))
        self.decay_start = max(self.total_steps - self.decay_steps, 0) + 1
        self.final, self.shape = final, shape

    def __call__(self, step: int) -> float:
        progress = max(step - 1 - (self.total_steps - self.decay_steps), 0) / self.decay_steps
        if self.shape == "cosine":
            return super().__call__(step) * _half_cosine(1.0, self.final, progress)
        fallen = math.sqrt(progress) if self.shape == "sqrt" else progress
        return super().__call__(step) * (1 - (1 - self.final) * fallen)
