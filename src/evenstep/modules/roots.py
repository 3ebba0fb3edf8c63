"""Naming, copying and loading a user's modules, where the plain call would miss something."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from evenstep.errors import SharedError, UserError

T = TypeVar("T")
# The model under "", and under "task" a task that is a module. Config keys name parts by these.
Roots = dict[str, nn.Module]


def roots_of(model: nn.Module, task: nn.Module | None) -> Roots:
    return {"": model} if task is None else {"": model, "task": task}


def by_checkpoint_key(roots: Roots) -> dict[str, nn.Module]:
    return {name or "model": root for name, root in roots.items()}


def named_modules(roots: Roots) -> list[tuple[str, nn.Module]]:
    """A module with two names is listed under both."""
    return [
        pair
        for prefix, root in roots.items()
        for pair in root.named_modules(prefix=prefix, remove_duplicate=False)
    ]


def parameter_names(roots: Roots) -> dict[nn.Parameter, list[str]]:
    """A tied weight has several names."""
    names: dict[nn.Parameter, list[str]] = {}
    for prefix, root in roots.items():
        for name, parameter in root.named_parameters(prefix, remove_duplicate=False):
            names.setdefault(parameter, []).append(name)
    return names


def sparse_embeddings(module: nn.Module) -> list[nn.Embedding | nn.EmbeddingBag]:
    """Those that are trained, and so get sparse gradients."""
    tables = [each for each in module.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
    return [each for each in tables if each.sparse and each.weight.requires_grad]


def deep_copy(value: T, purpose: str, swapped: Mapping[Any, torch.Tensor] | None = None) -> T:
    """A copy in which each parameter in `swapped` is replaced by its value there."""
    memo = {id(old): new for old, new in (swapped or {}).items()}
    try:
        with _DetachWhenCopying():
            return copy.deepcopy(value, memo)
    except (TypeError, RuntimeError) as error:
        raise UserError(
            f"{purpose} needs a copy of the model, but copy.deepcopy fails: {error}\n"
            "Keep open files, locks and the like out of its attributes, or define __getstate__."
        ) from error


def load_module_state(module: nn.Module, state: Mapping[str, Any], buffers: Iterable[str]) -> None:
    """`load_state_dict`, also for those of the named buffers that appeared or grew in training."""
    own = dict(module.named_buffers(remove_duplicate=False))
    device = next((each.device for each in module.parameters()), None)
    for name in buffers:
        if name not in state or (name in own and is_lazy(own[name])):
            continue
        if name not in own or own[name].shape != state[name].shape:
            path, _, attribute = name.rpartition(".")
            empty = torch.empty_like(state[name], device=device)
            module.get_submodule(path).register_buffer(attribute, empty)
    module.load_state_dict(state)


@contextmanager
def forbid_new_parameters(modules: Mapping[str, nn.Module]) -> Iterator[None]:
    """Around `on_start`. The optimizers are made before it, and a resume loads before it."""
    before = {key: {*dict(each.named_parameters())} for key, each in modules.items()}
    yield
    for key, module in modules.items():
        if added := [name for name, _ in module.named_parameters() if name not in before[key]]:
            raise SharedError(
                f"on_start added {added[0]} to the {key}, which a resume could not load.\n"
                "Make it in the __init__ of the model or the task."
            )


def buffer_names(module: nn.Module) -> list[str]:
    return [name for name, _ in module.named_buffers(remove_duplicate=False)]


class _DetachWhenCopying(TorchFunctionMode):
    """torch refuses to copy a lazy buffer, or a computed tensor such as weight norm's weight."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and isinstance(args[0], nn.UninitializedBuffer):
            return type(args[0])(device=args[0].device, dtype=args[0].dtype)  # type: ignore[call-arg]
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))
