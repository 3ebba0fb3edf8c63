"""Trial forward passes before training. They run on copies under `no_grad`, and leave no trace."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from evenstep.config.factory import Factory
from evenstep.distributed.ranks import without_process_group
from evenstep.errors import UserError
from evenstep.interfaces import original
from evenstep.modules.blocks import Blocks
from evenstep.modules.first_weights import is_on_meta
from evenstep.modules.modes import Modes
from evenstep.modules.roots import deep_copy, named_modules, roots_of
from evenstep.rng import preserved_generators, seed_globals
from evenstep.training.pipeline import Pipeline
from evenstep.training.task import Task, TaskForward, checked_task, module_of


class Subject(Protocol):
    """What a trial needs of an experiment."""

    @property
    def factory(self) -> Factory: ...
    @property
    def model(self) -> nn.Module: ...
    @property
    def task(self) -> Task: ...
    @property
    def blocks(self) -> Blocks: ...


class Trial:
    """Copies of the model and the task, on this rank's device."""

    def __init__(self, factory: Factory, model: nn.Module, task: Task) -> None:
        self.factory, self.task = factory, task
        self.forward = TaskForward(model, task, False)
        self.roots = roots_of(model, module_of(task))

    @classmethod
    def copying(cls, factory: Factory, model: nn.Module, task: Task, purpose: str) -> "Trial":
        model, own = deep_copy((model, original(task)), purpose)
        trial = cls(factory, model, checked_task(own))
        trial.forward.to(factory.ranks.device)
        return trial

    @classmethod
    @contextmanager
    def of(cls, experiment: Subject) -> Iterator["Trial"]:
        """For a model of any size: one that is to be sharded comes a block at a time."""
        factory, device = experiment.factory, experiment.factory.ranks.device
        is_large = factory.shards > 1 or is_on_meta(experiment.model)
        blocks = list(experiment.blocks.values()) if is_large else []
        with preserved_generators():
            try:
                model, own = _copy_by_blocks(experiment, blocks, device)
                trial = cls(factory, model, checked_task(own))
            except UserError:  # it cannot be copied, but it can be built again
                trial = cls(factory, factory.model().to(device), factory.task())
                trial.forward.to(device)
            yield trial

    @cached_property
    def modes(self) -> Modes:
        return Modes(self.roots, self.factory.settings.keep_in_eval)

    def losses(self, batch: Any, seed: int = 0, sets_modes: bool = True) -> dict[str | None, Any]:
        """What the task's loss returns, by phase."""
        if sets_modes:
            self.modes.train()
        found = {}
        for phase in self.forward.phases or [None]:
            with self.calling(seed, autocasts=True):
                found[phase] = self.forward.loss(batch, phase)
        return found

    def evaluate(self, batch: Any, seed: int = 0, autocasts: bool = True) -> Any:
        _ = self.modes  # which notes the modes that the modules arrived in
        for root in self.roots.values():
            root.eval()
        with self.calling(seed, autocasts):
            return self.task.evaluate(self.forward.model, batch)

    @contextmanager
    def calling(self, seed: int, autocasts: bool) -> Iterator[None]:
        settings, device = self.factory.settings, self.factory.ranks.device
        seed_globals(settings.seed, "trial", seed, device)
        autocast = settings.autocast(device) if autocasts else nullcontext()
        with without_process_group(), torch.no_grad(), autocast:
            yield


def _copy_by_blocks(
    experiment: Subject, blocks: list[nn.Module], device: torch.device
) -> tuple[nn.Module, Any]:
    """The copies of these blocks have weights only while they run."""

    def values(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor.detach().to(device, copy=True)
        made = torch.ones_like(tensor, device=device)  # any values serve the checks
        return made.uniform_(-0.05, 0.05) if made.ndim > 1 and made.is_floating_point() else made

    roots = roots_of(experiment.model, module_of(experiment.task)).values()
    later = {parameter for block in blocks for parameter in block.parameters()}
    swapped = {each: values(each) for root in roots for each in root.buffers()}
    for each in {parameter for root in roots for parameter in root.parameters()}:
        if type(each) is nn.Parameter:  # a subclass knows best how to copy itself
            own = torch.empty(0, dtype=each.dtype, device=device) if each in later else values(each)
            swapped[each] = nn.Parameter(own, each.requires_grad)
    whole = experiment.model, original(experiment.task), blocks
    model, task, copies = deep_copy(whole, "a trial", swapped)

    def fill(block: nn.Module, is_entered: bool, *_: Any) -> None:
        for each in block.parameters():
            swapped[each].data = values(each) if is_entered else swapped[each].new_empty(0)

    for block, own_copy in zip(blocks, copies, strict=True):
        own_copy.register_forward_pre_hook(partial(fill, block, True))
        own_copy.register_forward_hook(partial(fill, block, False))
    return model.to(device), task


def trial_forward(trial: Trial, pipeline: Pipeline, count: int | None, sets_modes: bool) -> None:
    _, batch = trial.factory.spare_batch(pipeline, count)
    trial.losses(batch, sets_modes=sets_modes)


def initialize_lazy_modules(
    model: nn.Module, task: Task, factory: Factory, pipeline: Pipeline
) -> None:
    """Gives them their shapes and first values, which the optimizer and DDP need."""
    modules = dict(named_modules(roots_of(model, module_of(task))))
    if not (lazy := [name for name, module in modules.items() if _lazy_tensors(module)]):
        return
    trial = Trial.copying(factory, model, task, "a lazy module")
    copies = dict(named_modules(trial.roots))

    def copy_first_values(own_copy: nn.Module, _inputs: Any) -> None:
        real = next(modules[name] for name in lazy if copies[name] is own_copy)
        for name, tensor in _lazy_tensors(real).items():
            if not is_lazy(value := getattr(own_copy, name)):
                tensor.materialize(value.shape, dtype=value.dtype)
                tensor.detach().copy_(value)

    for name in lazy:  # runs after the module has initialized itself, and before its forward pass
        copies[name].register_forward_pre_hook(copy_first_values)
    trial.forward.train()
    trial_forward(trial, pipeline, None, sets_modes=False)
    if unused := [name for name in lazy if _lazy_tensors(modules[name])]:
        raise UserError(
            f"the lazy module {unused[0]} is not called by the task's loss, so its size is "
            "unknown.\nGive it its sizes, as in nn.Linear."
        )


def _lazy_tensors(module: nn.Module) -> dict[str, Any]:
    own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    return {name: tensor for name, tensor in own if is_lazy(tensor)}
