"""The best validation so far, and early stopping."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from evenstep.clock.durations import DurationText, parse_duration
from evenstep.clock.plan import Plan, in_records
from evenstep.errors import UserError, nearest
from evenstep.tracking.metrics_file import guessed_mode
from evenstep.training.task import Task


@dataclass(frozen=True)
class BestConfig:
    """The `best` keys of the config. What is null comes from the task."""

    metric: str | None = None
    mode: Literal["min", "max"] | None = None
    patience: DurationText | None = None


class Best:
    def __init__(self, config: BestConfig, task: Task, plan: Plan) -> None:
        self.metric = config.metric or task.best_metric
        is_tasks = self.metric.replace("/ema/", "/") == task.best_metric.replace("/ema/", "/")
        stated = config.mode or (task.best_mode if is_tasks else None)
        if stated not in ("min", "max", None):
            raise UserError(f'the task\'s best_mode is {stated!r}, but it must be "min" or "max".')
        self.mode = stated or guessed_mode(self.metric)
        self.mode_is_guessed = stated is None and not self.metric.endswith("/loss")
        self.plan, self.patience = plan, None
        if config.patience is not None:
            self.patience = parse_duration("best.patience", config.patience)
            plan.to_steps(self.patience)  # refuses a unit that the schedule does not have
        self.step: int | None = None
        self.metrics: dict[str, float] = {}
        self.latest_step = 0

    def consider(self, step: int, metrics: dict[str, float]) -> bool:
        """Records a validation, and returns whether it is the best so far."""
        self.latest_step = step
        if self.problem_with(metrics):
            return False
        sign = 1 if self.mode == "max" else -1
        to_beat = sign * self.metrics[self.metric] if self.metrics else -math.inf
        if improved := sign * metrics[self.metric] > to_beat:
            self.step, self.metrics = step, metrics
        return improved

    def problem_with(self, metrics: dict[str, float]) -> str | None:
        """Why these scores cannot be compared, if they cannot."""
        if self.metric not in metrics:
            return f"the task did not report {self.metric}. {nearest(self.metric, metrics)}"
        if not math.isfinite(value := metrics[self.metric]):
            return f"{self.metric} is {value}."
        return None

    @property
    def out_of_patience(self) -> bool:
        if self.patience is None or self.step is None:
            return False
        ruler = self.plan.ruler
        if (records := in_records(self.patience, ruler)) is None:
            return self.latest_step - self.step >= self.plan.to_steps(self.patience)
        # Count whole validation periods, or rounding to steps could add one more validation.
        every = self.plan.validation
        if every.ruler is not None and every.period is not None:
            marks = every.count_until(self.latest_step) - every.count_until(self.step)
            return marks * every.period >= records
        return ruler.records_after(self.latest_step) - ruler.records_after(self.step) >= records

    def summary(self) -> dict[str, Any] | None:
        if self.step is None:
            return None
        return {"metric": self.metric, "mode": self.mode, "step": self.step, **self.metrics}

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "metrics": self.metrics, "latest_step": self.latest_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.metrics = state["step"], state["metrics"]
        self.latest_step = state["latest_step"]
