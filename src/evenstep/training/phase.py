"""One loss and the optimizers that it trains: accumulate, scale, clip and step.

A task without `phases` has a single phase, which has no name and holds every optimizer.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from evenstep.distributed.buffers import BufferCopy
from evenstep.distributed.parallel import Parallel, parallelize
from evenstep.distributed.ranks import Ranks
from evenstep.errors import SharedError
from evenstep.loaders.base import Loaded
from evenstep.rng import seed_globals
from evenstep.training.accumulation import Accumulator, correct_for_weight
from evenstep.training.clipping import clip, gradient_norm
from evenstep.training.exact import ExactAccumulator
from evenstep.training.loss_meter import LossMeter
from evenstep.training.optimization import Optimization
from evenstep.training.overflow import undo_if_overflowed
from evenstep.training.step_config import StepConfig
from evenstep.training.task import TaskForward


class Phase:
    def __init__(
        self,
        name: str | None,
        every: int,
        optimizations: list[Optimization],
        forward: TaskForward,
        config: StepConfig,
        ranks: Ranks,
        sharded: Parallel | None,
    ) -> None:
        self.name, self.every, self.optimizations = name, every, optimizations
        self.forward, self.config, self.ranks, self.sharded = forward, config, ranks, sharded
        optimizers = [each.optimizer for each in optimizations]
        self.optimizer: Any = optimizers[0] if len(optimizers) == 1 else _Together(optimizers)
        self.is_scaled = config.precision == "fp16"
        self.scaler = torch.amp.GradScaler(ranks.device.type, enabled=self.is_scaled)
        what = "the loss" if name is None else f"the loss of {name}"
        self.losses = LossMeter(ranks, what, skips_overflows=self.is_scaled)
        self.before_optimizer_step: Callable[[str | None], None] | None = None
        self.wrap()

    def wrap(self) -> None:
        """Call it again whenever other parameters are trained, since DDP fixes them here."""
        self.parameters = [p for each in self.optimizations for p in each.parameters]
        own = set(self.parameters)
        trainable = [each for each in self.forward.parameters() if each.requires_grad]
        self._others = [each for each in trainable if each not in own and self.name is not None]
        self.accumulator: Accumulator | ExactAccumulator | None = None
        if len(trainable) > len(self._others):
            with _frozen(self._others):
                self.accumulator = self._make_accumulator()
        elif self.name is None:
            raise SharedError("every parameter is frozen now, so there is nothing to train.")

    def _make_accumulator(self) -> Accumulator | ExactAccumulator:
        rest = self.scaler, self.config, self.ranks, self.name
        if self.config.exact:
            return ExactAccumulator(self.forward, *rest)
        unused = self.config.find_unused_parameters
        return Accumulator(self.sharded or parallelize(self.forward, self.ranks, unused), *rest)

    def run(
        self, step: int, micro_batches: Iterator[Loaded], count: int, records: int, measure: bool
    ) -> None:
        """`measure` asks for the gradient's norm."""
        if self.accumulator is None:
            return
        parameters, max_norm = self.parameters, self.config.clip_grad_norm
        buffers = BufferCopy(self.forward) if self.is_scaled else None
        if self._others:
            with _frozen(self._others):
                loss, weight, sums = self.accumulator.backward(micro_batches, count, records)
        else:
            loss, weight, sums = self.accumulator.backward(micro_batches, count, records)
        self.losses.add(step, loss, weight, sums)
        if buffers is not None:
            undo_if_overflowed(loss, buffers, parameters)
        if self.config.exact:  # for an optimizer that draws, since each rank's last batch differs
            seed_globals(self.config.seed, f"optimizer {self.name}", step, self.ranks.device)
        correct_for_weight(parameters, weight, records)
        if self.is_scaled and (measure or max_norm or self.before_optimizer_step):
            self.scaler.unscale_(self.optimizer)
        if self.before_optimizer_step is not None:
            self.before_optimizer_step(self.name)
        if measure or max_norm:
            norm = gradient_norm(parameters)
            self.losses.grad_norm = norm if measure else self.losses.grad_norm
            if max_norm:
                clip(parameters, max_norm, norm)
        if self.is_scaled:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()
        for parameter in parameters:
            parameter.grad = None

    def take_metrics(self) -> dict[str, float]:
        means = self.losses.take_means()
        if self.name is not None and means.keys() == {"loss"} and math.isnan(means["loss"]):
            return {}  # it has not run since the last row
        if self.losses.skipped:
            means["skipped_steps"] = self.losses.skipped
        prefix = "train" if self.name is None else f"train/{self.name}"
        return {f"{prefix}/{name}": value for name, value in means.items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "losses": self.losses.state_dict(),
            "overflow": {"skipped": self.losses.skipped, "in_a_row": self.losses.in_a_row},
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.losses.load_state_dict(state["losses"])
        if (counts := state["overflow"]) is not None:
            self.losses.skipped, self.losses.in_a_row = counts["skipped"], counts["in_a_row"]
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])


class _Together:
    """Several optimizers as one, so that fp16's scaler skips a step for all of them or none."""

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self.optimizers = optimizers

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for each in self.optimizers for group in each.param_groups]

    def step(self) -> None:
        for each in self.optimizers:
            each.step()


@contextmanager
def _frozen(parameters: list[nn.Parameter]) -> Iterator[None]:
    for parameter in parameters:
        parameter.requires_grad = False
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad = True
