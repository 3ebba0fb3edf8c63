"""From gradients to new weights: the learning rate, clipping, loss scaling and the optimizer."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn

from evenstep.errors import UserError
from evenstep.training.modes import restoring
from evenstep.training.optimizer_state import regrouped
from evenstep.training.param_groups import Grouping
from evenstep.training.step_config import StepConfig


@runtime_checkable
class HasModes(Protocol):
    """A schedule-free optimizer: it trains at one point, and `eval()` moves to their average."""

    def train(self) -> None: ...

    def eval(self) -> None: ...


def check_needs_no_closure(kind: type) -> None:
    step = getattr(kind, "step", None)
    closure = inspect.signature(step).parameters.get("closure") if callable(step) else None
    if closure is not None and closure.default is closure.empty:
        raise UserError(
            f"the optimizer {kind.__name__} needs a closure that repeats a step's loss, and "
            "evenstep computes each step once. Use another optimizer, or evenstep.Steps."
        )


class Optimization:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        grouping: Grouping,
        peak_lr: float,
        config: StepConfig,
        device: torch.device,
    ) -> None:
        self.optimizer, self.grouping = optimizer, grouping
        self.peak_lr, self.config = peak_lr, config
        self.parameters = [each for group in optimizer.param_groups for each in group["params"]]
        self.scaler = torch.amp.GradScaler(device.type, enabled=config.precision == "fp16")
        self.lr = 0.0  # of the latest step
        self._peaks = [group["lr"] for group in optimizer.param_groups]
        self.modes = optimizer if isinstance(optimizer, HasModes) else None
        if self.modes is not None:
            self.modes.train()

    def step(self, lr_factor: float) -> None:
        """Applies and clears the gradients, with each group at this share of its peak rate."""
        self.lr = self.peak_lr * lr_factor
        for group, peak in zip(self.optimizer.param_groups, self._peaks, strict=True):
            group["lr"] = peak * lr_factor
        if self.config.clip_grad_norm is not None:
            self.scaler.unscale_(self.optimizer)
            _clip_grad_norm(self.parameters, self.config.clip_grad_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        for parameter in self.parameters:
            parameter.grad = None

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Inside, the parameters are those that are scored and saved as `model`."""
        if self.modes is None:
            yield
            return
        with restoring(self.parameters):
            self.modes.eval()
            try:
                yield
            finally:
                self.modes.train()

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state_dict(),
            "optimizer_layout": self._layout(),
            # What training goes on from, where that is not `model`.
            "train_weights": None if self.modes is None else [p.detach() for p in self.parameters],
            "scaler": self.scaler.state_dict(),
            "lr": self.lr,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call it after the model's weights are loaded."""
        saved, layout = state["optimizer"], state["optimizer_layout"]
        layout = layout or self.grouping.format_1_layout
        if layout != self._layout():
            saved = regrouped(saved, layout, self._layout(), self.optimizer.state_dict())
        self.optimizer.load_state_dict(saved)
        if state["train_weights"] is not None:
            for parameter, value in zip(self.parameters, state["train_weights"], strict=True):
                parameter.detach().copy_(value)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self.lr = state["lr"]

    def _layout(self) -> list[list[str]]:
        """The names of each group's parameters. One that the optimizer made itself has none."""
        names = self.grouping.names
        return [[names.get(p, [""])[0] for p in g["params"]] for g in self.optimizer.param_groups]


def _clip_grad_norm(parameters: list[nn.Parameter], max_norm: float) -> None:
    """torch's own function takes no sparse gradients."""
    sparse = [each for each in parameters if each.grad is not None and each.grad.is_sparse]
    if not sparse:
        nn.utils.clip_grad_norm_(parameters, max_norm)
        return
    values = []
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
            values.append(parameter.grad.values())
        elif parameter.grad is not None:
            values.append(parameter.grad)
    factor = (max_norm / (nn.utils.get_total_norm(values) + 1e-6)).clamp(max=1)
    for each in values:
        each.mul_(factor)
