"""The best validation so far, and early stopping."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from evenstep.clock.durations import DurationText, parse_duration
from evenstep.clock.plan import Plan, in_records
from evenstep.errors import UserError
from evenstep.interfaces import original
from evenstep.refusals import refuse
from evenstep.tracking.directions import Mode, known_mode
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
        self._stated = config.mode or _tasks_mode(task, self.metric)
        self.plan, self.patience = plan, None
        if config.patience is not None:
            self.patience = parse_duration("best.patience", config.patience)
            plan.to_steps(self.patience)  # refuses a unit that the schedule does not have
        self.step: int | None = None
        self.metrics: dict[str, float] = {}
        self.latest_step = 0

    @property
    def mode(self) -> Mode:
        if (mode := self._stated or known_mode(self.metric)) is None:
            raise UserError(
                f"nothing says whether {self.metric} is best at its lowest or its highest.\n"
                "Set best.mode=min or best.mode=max, or give the task a best_mode beside its "
                "best_metric."
            )
        return mode

    def check_is_reported(self, metrics: dict[str, float]) -> None:
        if self.metric not in metrics and self.step is None:
            scores = [name for name in metrics if not name.endswith("/records")]
            refuse(
                "best",
                f"best.metric is {self.metric}, but validation reports only {', '.join(scores)}."
                f"\nSet one of them, as in best.metric={next(iter(scores), 'NAME')}, with "
                "best.mode=min or max. `evenstep resume` takes these too. A callback's number "
                "counts if it is logged whenever `context.validates`.",
            )

    def consider(self, step: int, metrics: dict[str, float]) -> bool:
        """Records a validation, and returns whether it is the best so far."""
        self.latest_step = step
        if not math.isfinite(metrics.get(self.metric, math.nan)):
            return False
        sign = 1 if self.mode == "max" else -1
        to_beat = sign * self.metrics[self.metric] if self.metrics else -math.inf
        if improved := sign * metrics[self.metric] > to_beat:
            self.step, self.metrics = step, metrics
        return improved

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


def _tasks_mode(task: Task, metric: str) -> Mode | None:
    """A direction holds for the metric beside which it is stated, on any validation set."""
    own = original(task)
    scopes = [getattr(own, "__dict__", {}), *map(vars, type(own).__mro__)]
    stated_at = next((n for n, scope in enumerate(scopes) if "best_mode" in scope), None)
    if stated_at is None or (mode := task.best_mode) is None:
        return None
    if mode not in ("min", "max"):
        raise UserError(f'the task\'s best_mode is {mode!r}, but it must be "min" or "max".')
    # A subclass that names another metric does not inherit the direction with it.
    inherited = (scope["best_metric"] for scope in scopes[stated_at:] if "best_metric" in scope)
    stated_for = next((each for each in inherited if isinstance(each, str)), task.best_metric)
    return mode if stated_for.rpartition("/")[2] == metric.rpartition("/")[2] else None
