"""Trial forward passes before training. They run on copies under `no_grad`, and leave no trace."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from evenstep.errors import UserError
from evenstep.experiment.factory import Factory
from evenstep.interfaces import original
from evenstep.rng import seed_globals
from evenstep.samplers.stream import MicroBatch
from evenstep.training.modules import deep_copy, named_modules, roots_of
from evenstep.training.pipeline import Pipeline
from evenstep.training.task import Task, TaskForward, checked_task, module_of


def first_records(pipeline: Pipeline, count: int | None = None) -> MicroBatch:
    """Rank 0's first micro-batch, or its first `count` records."""
    first = next(replace(pipeline.stream, rank=0).micro_batches())
    return MicroBatch(first.positions[:count], first.records[:count], first.batch_start)


def trial_copy(model: nn.Module, task: Task, purpose: str) -> TaskForward:
    model, own = deep_copy((model, original(task)), purpose)
    return TaskForward(model, checked_task(own), False)


def trial_losses(forward: TaskForward, factory: Factory, batch: Any) -> dict[str | None, float]:
    """By phase."""
    device, losses = factory.ranks.device, {}
    with torch.no_grad(), factory.settings.autocast(device):
        for phase in forward.to(device).phases or [None]:
            seed_globals(factory.settings.seed, "trial", 0, device)
            losses[phase] = float(forward([batch], phase)[0])
    return losses


def trial_forward(
    forward: TaskForward, factory: Factory, pipeline: Pipeline, count: int | None
) -> None:
    loader = factory.loader(pipeline.feed)
    ((_, batch),) = loader.batches([first_records(pipeline, count)])
    loader.close()
    trial_losses(forward, factory, batch)


def initialize_lazy_modules(
    model: nn.Module, task: Task, factory: Factory, pipeline: Pipeline
) -> None:
    """Gives them their shapes and first values, which the optimizer and DDP need."""
    modules = dict(named_modules(roots_of(model, module_of(task))))
    if not (lazy := [name for name, module in modules.items() if _lazy_tensors(module)]):
        return
    forward = trial_copy(model, task, "a lazy module")
    copies = dict(named_modules(roots_of(forward.model, forward.task)))

    def copy_first_values(trial: nn.Module, _inputs: Any) -> None:
        real = next(modules[name] for name in lazy if copies[name] is trial)
        for name, tensor in _lazy_tensors(real).items():
            if not is_lazy(value := getattr(trial, name)):
                tensor.materialize(value.shape, dtype=value.dtype)
                tensor.detach().copy_(value)

    for name in lazy:  # runs after the module has initialized itself, and before its forward pass
        copies[name].register_forward_pre_hook(copy_first_values)
    trial_forward(forward.train(), factory, pipeline, None)
    if unused := [name for name in lazy if _lazy_tensors(modules[name])]:
        raise UserError(
            f"the lazy module {unused[0]} is not called by the task's loss, so its size is "
            "unknown.\nGive it its sizes, as in nn.Linear."
        )


def _lazy_tensors(module: nn.Module) -> dict[str, Any]:
    own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    return {name: tensor for name, tensor in own if is_lazy(tensor)}
