"""The model, its task and its optimizer, and one step of training them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from evenstep.distributed.parallel import parallelize
from evenstep.distributed.ranks import Ranks
from evenstep.loaders.base import Loaded
from evenstep.training.accumulation import Accumulator, correct_for_weight
from evenstep.training.ema import EMA
from evenstep.training.loss_meter import LossMeter
from evenstep.training.optimization import Optimization
from evenstep.training.step_config import StepConfig
from evenstep.training.task import Task, TaskForward, module_of


class Learner:
    def __init__(
        self,
        model: nn.Module,
        task: Task,
        make_optimizer: Callable[[list[dict[str, Any]]], torch.optim.Optimizer],
        peak_lr: float,
        config: StepConfig,
        ranks: Ranks,
    ) -> None:
        self.model, self.task_module = model, module_of(task)
        forward = TaskForward(model, task, config.find_unused_parameters).to(ranks.device).train()
        groups = config.param_groups.of(model, peak_lr)
        if self.task_module is not None and (own := list(self.task_module.parameters())):
            groups.append({"params": own, "lr": peak_lr})
        self.optimization = Optimization(make_optimizer(groups), peak_lr, config, ranks.device)
        self.parallel = parallelize(forward, ranks, config.find_unused_parameters)
        self.accumulator = Accumulator(self.parallel, self.optimization.scaler, config, ranks)
        self.ema = None if config.ema_decay is None else EMA(model, config.ema_decay)
        self.losses = LossMeter()
        if config.compile:
            forward.model = torch.compile(model)  # type: ignore[assignment]

    def update(
        self, step: int, micro_batches: Iterator[Loaded], count: int, records: int, lr_factor: float
    ) -> None:
        """Trains on this rank's `count` micro-batches of a step of `records` over all ranks."""
        loss, weight = self.accumulator.backward(micro_batches, count, records)
        self.losses.add(step, loss, weight)
        correct_for_weight(self.optimization.parameters, weight, records)
        self.optimization.step(lr_factor)
        if self.ema is not None:
            self.ema.update()

    def models_to_validate(self) -> dict[str, nn.Module]:
        """The plain models by their metrics' prefix, with rank 0's buffers as in a checkpoint."""
        self.parallel.sync_buffers(self.model)
        return {"": self.model} | ({} if self.ema is None else {"ema/": self.ema.module()})

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "task": None if self.task_module is None else self.task_module.state_dict(),
            "ema": None if self.ema is None else self.ema.state_dict(),
            "losses": self.losses.state_dict(),
            **self.optimization.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        if self.task_module is not None and state["task"] is not None:
            self.task_module.load_state_dict(state["task"])
        if self.ema is not None:
            self.ema.load_state_dict(state["ema"] or state["model"])
        self.losses.load_state_dict(state["losses"])
        self.optimization.load_state_dict(state)
