"""`callbacks=freeze`."""

from typing import Any

from torch import nn

from evenstep.clock.durations import DurationText, parse_duration
from evenstep.clock.plan import Plan
from evenstep.errors import SharedError, UserError, nearest
from evenstep.modules.roots import named_modules, roots_of
from evenstep.training import Context


class Freeze:
    """Freezes modules for a part of the run, and trains them outside it.

    Args:
        plan: The run's plan, which converts durations to steps.
        modules: Their names, such as `features` or `task.critic`.
        start: When they are frozen. None is the run's start.
        until: When they are unfrozen, counted from the run's start. None is never.
        eval_mode: Whether they are in eval mode while frozen, so that BatchNorm stays as it is.
    """

    def __init__(
        self,
        plan: Plan,
        modules: list[str],
        start: DurationText | None = None,
        until: DurationText | None = None,
        eval_mode: bool = True,
    ) -> None:
        def steps(key: str, duration: str | None, default: int) -> int:
            return default if duration is None else plan.to_steps(parse_duration(key, duration))

        if not modules:
            raise UserError("Freeze needs modules, as in 'callbacks.freeze.modules=[features]'")
        self.names, self.eval_mode = modules, eval_mode
        self.after = steps("callbacks.freeze.start", start, 0)
        self.last = steps("callbacks.freeze.until", until, plan.total_steps)
        self.is_frozen = False
        self.in_eval_before: list[str] = []

    def on_start(self, context: Context) -> None:
        task = context.task if isinstance(context.task, nn.Module) else None
        known = dict(named_modules(roots_of(context.model, task)))
        for name in self.names:
            if name not in known:
                raise SharedError(
                    f"Freeze names {name}, which is not a module of the model or the task.\n"
                    + nearest(name, known.keys() - {""})
                )
        self.modules = {name: known[name] for name in self.names}
        if self.is_frozen:  # a fork may start from a model that is not
            self._switch(True)

    def before_step(self, context: Context) -> None:
        if (frozen := self.after < context.step <= self.last) != self.is_frozen:
            self._switch(frozen)

    def _switch(self, frozen: bool) -> None:
        parts = named_modules(self.modules)
        if frozen and not self.is_frozen:
            self.in_eval_before = [name for name, part in parts if not part.training]
        self.is_frozen = frozen
        for module in self.modules.values():
            module.requires_grad_(not frozen)
            if self.eval_mode:
                module.train(not frozen)
        for name, part in parts:
            if name in self.in_eval_before:  # as `keep_in_eval` asks
                part.eval()

    def state_dict(self) -> dict[str, Any]:
        return {"is_frozen": self.is_frozen, "in_eval_before": self.in_eval_before}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.is_frozen, self.in_eval_before = state["is_frozen"], state["in_eval_before"]
