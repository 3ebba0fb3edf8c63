"""What the engine asks of a callback, and the calling of hooks."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from torch import nn

from evenstep.distributed.strategy import Strategy
from evenstep.errors import UserError
from evenstep.interfaces import check_interface, overrides
from evenstep.rng import seed_globals

if TYPE_CHECKING:
    from evenstep.training.context import Context

HOOKS = (
    *("on_start", "before_step", "before_optimizer_step", "after_step"),
    *("after_validation", "on_end"),
)
_STATE = ("state_dict", "load_state_dict")


class Callback(Protocol):
    """Any object with some of these methods. They run on every rank. A task may have them too."""

    def on_start(self, context: "Context") -> None:
        """Before the first step, and at each resume once the state is loaded."""
        return None

    def before_step(self, context: "Context") -> None:
        """Before a step's first forward pass."""
        return None

    def before_optimizer_step(self, context: "Context") -> None:
        """Once for each phase. The gradients are the whole step's: unscaled, not yet clipped."""
        return None

    def after_step(self, context: "Context") -> None:
        """Before the step is validated, logged or saved."""
        return None

    def after_validation(self, context: "Context", metrics: dict[str, float]) -> None:
        """Still in eval mode. What it logs can be `best.metric`."""
        return None

    def on_end(self, context: "Context") -> None:
        """After the last checkpoint of a run that has finished."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """What checkpoints keep. Rank 0's is saved, and every rank loads it."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """At a resume, before `on_start`."""
        return None


class Hooks:
    """Of the task, of any `train_step`, and then of the callbacks in the config's order."""

    def __init__(
        self, task: Any, train_step: Any, callbacks: dict[str, Any], seed: int, strategy: Strategy
    ) -> None:
        self.seed, self.strategy, self.device = seed, strategy, strategy.ranks.device
        owners = {"task": task, "train_step": train_step}
        owners |= {f"callbacks.{name}": callback for name, callback in callbacks.items()}
        for key, owner in owners.items():
            _check(key, owner)
        self.owners = owners
        self.modules = [each for each in callbacks.values() if isinstance(each, nn.Module)]
        self.methods: dict[str, list[Callable[..., None]]] = {
            hook: [getattr(o, hook) for o in owners.values() if overrides(o, Callback, hook)]
            for hook in HOOKS
        }
        self.exist = any(self.methods.values())
        self._stateful = {
            key: owner
            for key, owner in owners.items()
            if overrides(owner, Callback, "state_dict")
            and overrides(owner, Callback, "load_state_dict")
            and not (key == "task" and isinstance(owner, nn.Module))  # saved with the model
        }
        # Until `on_start`, an object may not have the attributes that its state is made of.
        self._before_start: dict[str, Any] | None = {}

    def call(self, hook: str, context: "Context", *arguments: Any) -> None:
        if methods := self.methods[hook]:
            purpose = hook if context.phase is None else f"{hook} {context.phase}"
            seed_globals(self.seed, purpose, context.step, self.device)
            for method in methods:
                with self.strategy.independently():
                    method(context, *arguments)

    def owners_without_state(self) -> dict[str, Any]:
        return {key: owner for key, owner in self.owners.items() if key not in self._stateful}

    def start(self, context: "Context") -> None:
        for module in self.modules:
            module.to(self.device)
        self.call("on_start", context)
        self._before_start = None

    def state_dict(self) -> dict[str, Any]:
        if self._before_start is not None:
            return self._before_start
        return {key: owner.state_dict() for key, owner in self._stateful.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._before_start = {key: state[key] for key in self._stateful if key in state}
        for key, own in self._before_start.items():
            self._stateful[key].load_state_dict(own)


def _check(key: str, owner: object) -> None:
    is_callback = key.startswith("callbacks.")
    check_interface(owner, Callback, "callback" if is_callback else key)
    if key == "task":
        return
    if is_callback and not any(overrides(owner, Callback, hook) for hook in HOOKS):
        raise UserError(
            f"{key} has none of the hooks {', '.join(HOOKS)}.\n"
            "docs/moving.md says which of them stands for each of Lightning's."
        )
    if len({overrides(owner, Callback, name) for name in _STATE}) > 1:
        raise UserError(f"{key} needs both state_dict and load_state_dict, or neither.")
