"""Train and eval mode. They change only through `train()` and `eval()`, which modules override."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from evenstep.dtensors import local
from evenstep.errors import UserError, nearest
from evenstep.modules.roots import Roots, named_modules
from evenstep.names import is_under


class Modes:
    """Make it before anything changes a mode, since it reads how the modules arrived.

    A part is held in eval mode if `keep_in_eval` names it, or if it arrives frozen and in eval
    mode and is either a BatchNorm or sits in a module that is in train mode.
    """

    def __init__(self, roots: Roots, keep_in_eval: list[str]) -> None:
        self.roots, modules = roots, dict(named_modules(roots))
        for name in keep_in_eval:
            if name not in modules:
                raise UserError(
                    f"keep_in_eval names {name}, which is not a module of the model or the task.\n"
                    + nearest(name, modules.keys() - {""})
                )
        self.held: dict[str, nn.Module] = {}
        self.released: list[str] = []  # BatchNorms that arrived in eval mode, and will train
        self.frozen_but_tracking: list[str] = []  # frozen BatchNorms whose statistics will move
        for name, module in modules.items():
            if is_under(name, tuple(self.held)) or (
                "" in self.held and name.split(".")[0] != "task"
            ):
                continue
            in_training = name in roots or modules[name.rpartition(".")[0]].training
            if name in keep_in_eval or _is_meant_for_eval(module, in_training):
                self.held[name] = module
            elif _tracks_statistics(module) and not module.training:
                self.released.append(name)
            elif _tracks_statistics(module) and _is_frozen(module):
                self.frozen_but_tracking.append(name)

    def train(self) -> None:
        for root in self.roots.values():
            root.train()
        for module in self.held.values():
            module.eval()

    def names_in_eval(self) -> list[str]:
        return [name for name, module in named_modules(self.roots) if not module.training]

    def restore(self, names_in_eval: list[str]) -> None:
        """From the top down, so that a part whose mode differs from its parent's keeps it."""
        in_eval = set(names_in_eval)
        for name, module in named_modules(self.roots):
            if module.training and name in in_eval:
                module.eval()
            elif not module.training and name not in in_eval:
                module.train()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        before = self.names_in_eval()  # a hook may have changed some
        with restoring(each for root in self.roots.values() for each in changed_by_mode(root)):
            for root in self.roots.values():
                root.eval()
            try:
                yield
            finally:
                self.restore(before)


def changed_by_mode(root: nn.Module) -> list[nn.Parameter]:
    """The weights of modules with a `train` of their own. LoRA layers merge and unmerge there."""
    return [
        parameter
        for module in root.modules()
        if type(module).train is not nn.Module.train or type(module).eval is not nn.Module.eval
        for parameter in module.parameters(recurse=False)
    ]


@contextmanager
def restoring(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Puts the values back, since a change and its inverse need not round to the same bits."""
    kept = [(tensor, local(tensor).detach().to("cpu", copy=True)) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, value in kept:
            local(tensor).detach().copy_(value)


def _is_meant_for_eval(module: nn.Module, parent_is_training: bool) -> bool:
    if module.training or not _is_frozen(module):
        return False
    has_parts = next(module.children(), None) is not None  # a lone Linear has no use for a mode
    return _tracks_statistics(module) or (parent_is_training and has_parts)


def _is_frozen(module: nn.Module) -> bool:
    return {parameter.requires_grad for parameter in module.parameters()} == {False}


def _tracks_statistics(module: nn.Module) -> bool:
    return vars(module).get("track_running_stats") is True
