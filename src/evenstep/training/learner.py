"""The model, its task and its optimizers, and one step of training them."""

import copy
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from evenstep.clock.lr import Curve
from evenstep.clock.schedulers import TorchScheduler
from evenstep.distributed.buffers import sync_buffers
from evenstep.distributed.dtensors import local
from evenstep.distributed.ranks import Ranks
from evenstep.loaders.base import Loaded
from evenstep.training.ema import EMA, ShardedEMA
from evenstep.training.modes import Modes
from evenstep.training.modules import buffer_names, load_module_state
from evenstep.training.only_trained import completed
from evenstep.training.optimization import Optimization
from evenstep.training.param_groups import Grouping
from evenstep.training.phase import Phase
from evenstep.training.step_config import StepConfig
from evenstep.training.task import MAIN, Task, TaskForward

if TYPE_CHECKING:
    from evenstep.distributed.fsdp import Sharding

_NO_CONTEXT = nullcontext()


class Sharded(NamedTuple):
    """What a learner needs under FSDP."""

    sharding: "Sharding"
    twin: nn.Module | None  # a second sharded model, for the EMA
    spare_batch: Callable[[], Any]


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
        sharded: Sharded | None = None,
    ) -> None:
        """The modules must be on the device, and in the modes in which they train."""
        self.model, self.task, self.modes, self.ranks = modes.roots[""], task, modes, ranks
        self.optimizations, self.lr_curve, self.grouping = optimizations, lr_curve, grouping
        # The model and any task that is a module, by their keys in a checkpoint.
        self.modules = {name or "model": each for name, each in modes.roots.items()}
        self.forward = forward = TaskForward(self.model, task, config.find_unused_parameters)
        self.sharding, parallel = None if sharded is None else sharded.sharding, None
        if sharded is not None:
            parallel = sharded.sharding.for_training(forward, sharded.spare_batch)
        rest = forward, config, ranks, parallel
        self.phases = [
            Phase(name, grouping.specs[name].every, [optimizations[name]], *rest)
            for name in forward.phases
        ] or [Phase(None, 1, list(optimizations.values()), *rest)]
        self._trainable = self._trainable_now()
        self.ema: EMA | None = None
        if (decay := config.ema_decay) is not None:
            twin = None if sharded is None else sharded.twin
            self.ema = (
                EMA(self.model, decay) if twin is None else ShardedEMA(self.model, decay, twin)
            )
        if config.compile:
            forward.model = torch.compile(self.model, mode=config.safe_compile_mode)  # type: ignore[assignment]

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

    def has_finite_weights(self) -> bool:
        """A sum is much quicker to find, and is finite only if they are."""
        weights = [local(each).detach() for each in self.forward.parameters()]
        is_finite = all(each.sum().isfinite() or each.isfinite().all() for each in weights)
        return not self.ranks.all_reduce_max([not is_finite])[0]

    def take_metrics(self) -> dict[str, float]:
        metrics = {k: v for phase in self.phases for k, v in phase.take_metrics().items()}
        for name, each in self.optimizations.items():
            metrics["lr" if name == MAIN else f"lr/{name}"] = each.lr
        return metrics

    @contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        with self._with_scored_weights(), self.modes.evaluating():
            with _NO_CONTEXT if self.sharding is None else self.sharding.runnable():
                yield

    def independently(self) -> AbstractContextManager[None]:
        """Around user code outside a step, in which each rank may call the model as it likes."""
        return _NO_CONTEXT if self.sharding is None else self.sharding.turns.independently()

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
            "frozen": [
                names[0] for each, names in self.grouping.names.items() if not each.requires_grad
            ],
            "in_eval": self.modes.names_in_eval(),
            **optimizers.pop(MAIN, {"optimizer": None}),
            **phases.pop(None, {}),
            "optimizers": optimizers,
            "phases": phases,
        }

    def load_weights(self, state: dict[str, Any]) -> None:
        for name, module in self.modules.items():
            if state[name] is not None:
                load_module_state(module, state[name], state["buffers"].get(name, ()))
        if self.ema is not None:
            buffers = state["buffers"].get("model", ())
            self.ema.load_state_dict(state["ema"] or state["model"], buffers)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = completed(state, self.modules)
        if state["in_eval"] is not None:  # before loading, for layers that merge weights in eval()
            self.modes.restore(state["in_eval"])
        self.load_weights(state)
        for name, each in self.optimizations.items():
            each.load_state_dict(state if name == MAIN else state["optimizers"][name])
        for phase in self.phases:
            phase.load_state_dict(state if phase.name is None else state["phases"][phase.name])
        if state["frozen"] is not None:
            frozen = set(state["frozen"])
            for parameter, names in self.grouping.names.items():
                parameter.requires_grad = names[0] not in frozen
        held = sum(len(each.parameters) for each in self.optimizations.values())
        has_grown = held != sum(len(phase.parameters) for phase in self.phases)
        if has_grown or self._trainable != self._trainable_now():
            self._trainable = []
            self.follow_requires_grad()

    def _trainable_now(self) -> list[bool]:
        return [each.requires_grad for each in self.grouping.names]

    @contextmanager
    def _with_scored_weights(self) -> Iterator[None]:
        with ExitStack() as stack:
            for each in self.optimizations.values():
                stack.enter_context(each.evaluating())
            yield
