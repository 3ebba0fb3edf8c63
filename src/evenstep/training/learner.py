"""The model, its task and its optimizers, and one step of training them."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from evenstep.clock.lr import Curve
from evenstep.clock.schedulers import TorchScheduler
from evenstep.distributed.parallel import sync_buffers
from evenstep.distributed.ranks import Ranks
from evenstep.loaders.base import Loaded
from evenstep.training.ema import EMA
from evenstep.training.modes import Modes
from evenstep.training.modules import buffer_names, load_module_state
from evenstep.training.optimization import Optimization
from evenstep.training.param_groups import Grouping
from evenstep.training.phase import Phase
from evenstep.training.step_config import StepConfig
from evenstep.training.task import MAIN, Task, TaskForward


class Learner:
    def __init__(
        self,
        task: Task,
        modes: Modes,
        grouping: Grouping,
        optimizations: dict[str, Optimization],
        lr_curve: Curve,
        config: StepConfig,
        ranks: Ranks,
    ) -> None:
        """The modules must be on the device, and in the modes in which they train."""
        self.model, self.task, self.modes, self.ranks = modes.roots[""], task, modes, ranks
        self.optimizations, self.lr_curve, self._names = optimizations, lr_curve, grouping.names
        # The model and any task that is a module, by their keys in a checkpoint.
        self.modules = {name or "model": each for name, each in modes.roots.items()}
        self.forward = forward = TaskForward(self.model, task, config.find_unused_parameters)
        self.phases = [
            Phase(name, grouping.specs[name].every, [optimizations[name]], forward, config, ranks)
            for name in forward.phases
        ] or [Phase(None, 1, list(optimizations.values()), forward, config, ranks)]
        self._trainable = self._trainable_now()
        self.ema = None if config.ema_decay is None else EMA(self.model, config.ema_decay)
        if config.compile:
            forward.model = torch.compile(self.model, mode=config.compile_mode)  # type: ignore[assignment]

    def update(
        self, step: int, micro_batches: Iterator[Loaded], count: int, records: int, next_log: int
    ) -> None:
        """Trains on this rank's `count` micro-batches of a step of `records` over all ranks."""
        curve = self.lr_curve
        factor = float(curve(step))
        momentum = curve.momentum if isinstance(curve, TorchScheduler) else None
        for each in self.optimizations.values():
            each.set_rate(factor, momentum)
        if self.phases[0].name is None:
            self.phases[0].run(step, micro_batches, count, records, step == next_log)
        else:
            kept = list(itertools.islice(micro_batches, count))
            for phase in self.phases:
                if step % phase.every == 0:
                    phase.run(step, iter(kept), count, records, next_log < step + phase.every)
        if self.ema is not None:
            self.ema.update()

    def follow_requires_grad(self) -> None:
        """Brings the optimizers and DDP up to date with what a hook has frozen or unfrozen."""
        optimizations = self.optimizations.values()
        now = self._trainable_now()
        if now == self._trainable and not any(each.has_new_groups for each in optimizations):
            return
        self._trainable = now
        groups = [group for each in optimizations for group in each.optimizer.param_groups]
        taken = {parameter for group in groups for parameter in group["params"]}
        for each in optimizations:
            each.add_unfrozen(taken)
        self.forward.zero_grad()
        for phase in self.phases:
            phase.wrap()

    def read_back(self) -> None:
        for phase in self.phases:
            phase.losses.read_back()

    def take_metrics(self) -> dict[str, float]:
        metrics = {k: v for phase in self.phases for k, v in phase.take_metrics().items()}
        for name, each in self.optimizations.items():
            metrics["lr" if name == MAIN else f"lr/{name}"] = each.lr
        return metrics

    @contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        with self._with_scored_weights(), self.modes.evaluating():
            yield

    @contextmanager
    def evaluating(self) -> Iterator[dict[str, nn.Module]]:
        """The models to validate, by their metrics' prefix: in eval mode, with rank 0's buffers."""
        sync_buffers(self.forward, self.ranks)
        models = {"": self.model} | ({} if self.ema is None else {"ema/": self.ema.module()})
        with self.in_eval_mode():
            yield models

    def state_dict(self) -> dict[str, Any]:
        """The main optimizer, and the only phase of a plain task, have their keys at the top."""
        with self._with_scored_weights():
            weights = {name: each.state_dict() for name, each in self.modules.items()}
            if any(each.modes for each in self.optimizations.values()):  # they will change back
                weights = copy.deepcopy(weights)
        optimizers = {name: each.state_dict() for name, each in self.optimizations.items()}
        phases = {phase.name: phase.state_dict() for phase in self.phases}
        return {
            "task": None,
            **weights,
            "buffers": {name: buffer_names(each) for name, each in self.modules.items()},
            "ema": None if self.ema is None else self.ema.state_dict(),
            "frozen": [names[0] for each, names in self._names.items() if not each.requires_grad],
            "in_eval": self.modes.names_in_eval(),
            **optimizers.pop(MAIN, {"optimizer": None}),
            **phases.pop(None, {}),
            "optimizers": optimizers,
            "phases": phases,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["in_eval"] is not None:  # first, for layers that merge weights in eval()
            self.modes.restore(state["in_eval"])
        for name, module in self.modules.items():
            if state[name] is not None:
                load_module_state(module, state[name], state["buffers"].get(name, ()))
        if self.ema is not None:
            buffers = state["buffers"].get("model", ())
            self.ema.load_state_dict(state["ema"] or state["model"], buffers)
        for name, each in self.optimizations.items():
            each.load_state_dict(state if name == MAIN else state["optimizers"][name])
        for phase in self.phases:
            phase.load_state_dict(state if phase.name is None else state["phases"][phase.name])
        if state["frozen"] is not None:
            frozen = set(state["frozen"])
            for parameter, names in self._names.items():
                parameter.requires_grad = names[0] not in frozen
        held = sum(len(each.parameters) for each in self.optimizations.values())
        has_grown = held != sum(len(phase.parameters) for phase in self.phases)
        if has_grown or self._trainable != self._trainable_now():
            self._trainable = []
            self.follow_requires_grad()

    def _trainable_now(self) -> list[bool]:
        return [each.requires_grad for each in self._names]

    @contextmanager
    def _with_scored_weights(self) -> Iterator[None]:
        with ExitStack() as stack:
            for each in self.optimizations.values():
                stack.enter_context(each.evaluating())
            yield
