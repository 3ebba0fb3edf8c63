"""An optimizer: its learning rates, its groups as they grow, and its state."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn

from evenstep.checkpoints.state import Layout, OptimizerState
from evenstep.modules.modes import restoring
from evenstep.training.gpu import prepare_fused
from evenstep.training.optimizer_state import regrouped
from evenstep.training.param_groups import Grouping


@runtime_checkable
class HasModes(Protocol):
    """A schedule-free optimizer: it trains at one point, and `eval()` moves to their average."""

    def train(self) -> None: ...

    def eval(self) -> None: ...


def needs_closure(kind: Any) -> bool:
    step = getattr(kind, "step", None)
    closure = inspect.signature(step).parameters.get("closure") if callable(step) else None
    return closure is not None and closure.default is closure.empty


class Optimizers:
    """Several as one, so that fp16's scaler skips a step for all of them or for none."""

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self.optimizers = optimizers

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def step(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()


class Optimization:
    """One optimizer, with the peak rate of each of its groups."""

    def __init__(
        self, name: str, optimizer: torch.optim.Optimizer, grouping: Grouping, peak_lr: float
    ) -> None:
        self.name, self.optimizer, self.grouping, self.peak_lr = name, optimizer, grouping, peak_lr
        self.lr = 0.0  # of the latest step
        self._first_groups = len(optimizer.param_groups)
        self._peaks: list[float] = []
        self._take_in_new_groups()
        self.modes = optimizer if isinstance(optimizer, HasModes) else None
        if self.modes is not None:
            self.modes.train()

    def set_rate(self, factor: float, momentum: float | None) -> None:
        """Puts each group at this share of its peak rate."""
        self.lr = self.peak_lr * factor
        for group, peak in zip(self.optimizer.param_groups, self._peaks, strict=True):
            group["lr"] = peak * factor
            if momentum is not None and "betas" in group:
                group["betas"] = (momentum, *group["betas"][1:])
            elif momentum is not None and "momentum" in group:
                group["momentum"] = momentum

    @property
    def has_new_groups(self) -> bool:
        return len(self.optimizer.param_groups) != len(self._peaks)

    def add_unfrozen(self, taken: set[nn.Parameter]) -> None:
        """Adds its parameters that require a gradient and are not `taken` by any optimizer."""
        for group in self.grouping.for_optimizer(self.peak_lr, self.name, without=taken):
            self.optimizer.add_param_group(group)
        self._take_in_new_groups()

    def _take_in_new_groups(self) -> None:
        groups = self.optimizer.param_groups
        self._peaks += [group["lr"] for group in groups[len(self._peaks) :]]
        self.parameters = [each for group in groups for each in group["params"]]
        prepare_fused(self.optimizer)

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

    def state_dict(self) -> OptimizerState:
        return {
            "optimizer": self.optimizer.state_dict(),
            "optimizer_layout": self._layout(),
            "train_weights": None if self.modes is None else [p.detach() for p in self.parameters],
            "lr": self.lr,
            "added_peaks": [self.peak_lr, self._peaks[self._first_groups :]],
        }

    def load_state_dict(self, state: OptimizerState) -> None:
        """Call it after the model's weights are loaded."""
        saved, layout = state["optimizer"], state["optimizer_layout"]
        assert saved is not None and layout is not None
        peak_then, peaks = state["added_peaks"]
        by_name = {names[0]: each for each, names in self.grouping.names.items()}
        for names, peak in zip(layout[len(layout) - len(peaks) :], peaks, strict=True):
            rate = peak * (self.peak_lr / peak_then) if peak_then else peak  # a fork may change it
            self.optimizer.add_param_group({"params": [by_name[n] for n in names], "lr": rate})
        self._take_in_new_groups()
        if layout != self._layout():
            saved = regrouped(saved, layout, self._layout(), self.optimizer.state_dict())
        # These follow the device and the sharding, and not the checkpoint.
        kernels = {k: v for k, v in self.optimizer.defaults.items() if k in ("fused", "foreach")}
        if kernels:
            saved = saved | {"param_groups": [each | kernels for each in saved["param_groups"]]}
        self.optimizer.load_state_dict(saved)
        prepare_fused(self.optimizer)
        if state["train_weights"] is not None:
            for parameter, value in zip(self.parameters, state["train_weights"], strict=True):
                parameter.detach().copy_(value)
        self.lr = state["lr"]

    def _layout(self) -> Layout:
        """The names of each group's parameters. One that the optimizer made itself has none."""
        names = self.grouping.names
        return [[names.get(p, [""])[0] for p in g["params"]] for g in self.optimizer.param_groups]
