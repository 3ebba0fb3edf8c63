"""The model, its task and its optimizer, and one step of training them."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from evenstep.distributed.parallel import parallelize
from evenstep.distributed.ranks import Ranks
from evenstep.loaders.base import Loaded
from evenstep.training.accumulation import Accumulator, correct_for_weight
from evenstep.training.ema import EMA
from evenstep.training.loss_meter import LossMeter
from evenstep.training.modes import Modes
from evenstep.training.modules import buffer_names, load_module_state
from evenstep.training.optimization import Optimization
from evenstep.training.overflow import OverflowGuard
from evenstep.training.param_groups import Grouping
from evenstep.training.step_config import StepConfig
from evenstep.training.task import Task, TaskForward


class Learner:
    def __init__(
        self,
        model: nn.Module,
        task: Task,
        grouping: Grouping,
        modes: Modes,
        make_optimizer: Callable[[list[dict[str, Any]]], torch.optim.Optimizer],
        peak_lr: float,
        config: StepConfig,
        ranks: Ranks,
    ) -> None:
        self.model, self.modes = model, modes
        # The model and any task that is a module, by their keys in a checkpoint.
        self.modules = {name or "model": each for name, each in modes.roots.items()}
        self.forward = TaskForward(model, task, config.find_unused_parameters).to(ranks.device)
        modes.train()
        optimizer = make_optimizer(grouping.for_optimizer(peak_lr))
        self.optimization = Optimization(optimizer, grouping, peak_lr, config, ranks.device)
        self.parallel = parallelize(self.forward, ranks, config.find_unused_parameters)
        self.accumulator = Accumulator(self.parallel, self.optimization.scaler, config, ranks)
        self.ema = None if config.ema_decay is None else EMA(model, config.ema_decay)
        self.overflow = OverflowGuard(self.forward) if config.precision == "fp16" else None
        self.losses = LossMeter()
        if config.compile:
            self.forward.model = torch.compile(model)  # type: ignore[assignment]

    def update(
        self, step: int, micro_batches: Iterator[Loaded], count: int, records: int, lr_factor: float
    ) -> None:
        """Trains on this rank's `count` micro-batches of a step of `records` over all ranks."""
        parameters = self.optimization.parameters
        if self.overflow is not None:
            self.overflow.before_step()
        loss, weight = self.accumulator.backward(micro_batches, count, records)
        if self.overflow is None or not self.overflow.skips(step, loss, parameters):
            self.losses.add(step, loss, weight)
        correct_for_weight(parameters, weight, records)
        self.optimization.step(float(lr_factor))
        if self.ema is not None:
            self.ema.update()

    @contextmanager
    def evaluating(self) -> Iterator[dict[str, nn.Module]]:
        """The models to validate, by their metrics' prefix: in eval mode, with rank 0's buffers."""
        self.parallel.sync_buffers(self.forward)
        models = {"": self.model}
        if self.ema is not None:
            models["ema/"] = self.ema.module()
            models["ema/"].eval()
        with self.optimization.evaluating(), self.modes.evaluating():
            yield models

    def state_dict(self) -> dict[str, Any]:
        with self.optimization.evaluating():
            weights = {name: each.state_dict() for name, each in self.modules.items()}
            if self.optimization.modes is not None:  # the parameters are about to change back
                weights = copy.deepcopy(weights)
        return {
            "task": None,
            **weights,
            "buffers": {name: buffer_names(each) for name, each in self.modules.items()},
            "ema": None if self.ema is None else self.ema.state_dict(),
            "losses": self.losses.state_dict(),
            "overflow": None if self.overflow is None else self.overflow.state_dict(),
            **self.optimization.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, module in self.modules.items():
            if state[name] is not None:
                load_module_state(module, state[name], state["buffers"].get(name, ()))
        if self.ema is not None:
            buffers = state["buffers"].get("model", ())
            self.ema.load_state_dict(state["ema"] or state["model"], buffers)
        if self.overflow is not None and state["overflow"] is not None:
            self.overflow.load_state_dict(state["overflow"])
        self.losses.load_state_dict(state["losses"])
        self.optimization.load_state_dict(state)
