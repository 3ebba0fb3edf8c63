"""`parallel.meta_init`: a model is built without weights, and gets them one block at a time.

Each block is initialized whole and from a seed of its own, so the ranks make no difference. A
pretrained model has a method `stored_weights(name)` instead, which reads a tensor from its files.
"""

import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from evenstep.errors import SharedError, UserError
from evenstep.modules.roots import deep_copy
from evenstep.names import is_under
from evenstep.rng import seed_globals

_PRETRAINED = (
    "parallel.meta_init=true cannot load pretrained weights into a model without stored_weights.\n"
    "Turn it off: each rank then builds the model in host memory, and shards it from there."
)
_FIX = "Give the model a method init_weights() that sets it, or turn parallel.meta_init off."


def build_on_meta(build: Callable[[], Any]) -> Any:
    try:
        with torch.device("meta"), warnings.catch_warnings():
            warnings.filterwarnings("error", ".*from a non-meta parameter")
            model = build()
    except Exception as error:
        if "non-meta" in str(error) or "from_pretrained" in str(error):
            raise UserError(_PRETRAINED) from error
        raise
    if isinstance(model, nn.Module) and not all(each.is_meta for each in model.parameters()):
        raise UserError(_PRETRAINED)
    return model


def is_on_meta(model: nn.Module) -> bool:
    return any(each.is_meta for each in model.parameters())


def first_value(model: Any, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """The tensor or, if it is on the meta device, any stored weights for it."""
    if tensor.is_meta and hasattr(model, "stored_weights"):
        return model.stored_weights(name).to(tensor.dtype, copy=True)
    return tensor


class FirstWeights:
    def __init__(self, model: nn.Module, blocks: Iterable[str], seed: int) -> None:
        self.model, self.blocks, self.seed = model, tuple(blocks), seed
        self._pristine = deep_copy(model, "parallel.meta_init")
        for path, module in model.named_modules():
            for name, value in vars(module).items():
                if isinstance(value, torch.Tensor) and value.is_meta:
                    raise UserError(
                        f"parallel.meta_init=true leaves {path}.{name} without values, since it is "
                        "no parameter or buffer.\nRegister it as one."
                    )

    def fill_all(self) -> None:
        for block in (*self.blocks, ""):
            self.fill(block)

    def fill(self, block: str) -> None:
        """One block's tensors or, for "", those that are in none."""
        values = self.draw(block)
        for name, tensor in _tensors(self.model).items():
            if name in values:
                new = values[name].detach()
                if isinstance(tensor, nn.Parameter):
                    new = nn.Parameter(new, tensor.requires_grad)
                torch.utils.swap_tensors(tensor, new)  # which keeps tied weights tied

    def draw(self, block: str) -> dict[str, torch.Tensor]:
        """The model initializes a copy of itself, in which only this block's tensors are real."""

        def is_own(name: str) -> bool:
            return is_under(name, (block,)) if block else not is_under(name, self.blocks)

        own = {n: t for n, t in _tensors(self._pristine).items() if is_own(n) and t.is_meta}
        if hasattr(self.model, "stored_weights"):
            return {name: first_value(self.model, name, tensor) for name, tensor in own.items()}
        copy: Any = deep_copy(self._pristine, "", {each: _unset(each) for each in own.values()})
        seed_globals(self.seed, f"model {block}", 0)
        with torch.no_grad():
            for name, module in reversed(list(copy.named_modules())):
                if is_own(name) and hasattr(module, "reset_parameters"):
                    module.reset_parameters()
            if hasattr(copy, "init_weights"):
                copy.init_weights()
        values = {name: each for name, each in _tensors(copy).items() if name in own}
        for name, value in values.items():
            is_doubtful = value.dtype == torch.bool and not hasattr(copy, "init_weights")
            if is_doubtful or value.is_meta or _is_unset(value):
                raise SharedError(f"parallel.meta_init=true leaves {name} without values.\n{_FIX}")
        return values


def _tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _mark(dtype: torch.dtype) -> float:
    """A value that no initialization gives."""
    if dtype.is_floating_point or dtype.is_complex:
        return math.nan
    return 0 if dtype == torch.bool else torch.iinfo(dtype).max - 2


def _unset(tensor: torch.Tensor) -> torch.Tensor:
    marked = torch.full(tensor.shape, _mark(tensor.dtype), dtype=tensor.dtype)
    return (
        nn.Parameter(marked, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else marked
    )


def _is_unset(tensor: torch.Tensor) -> bool:
    if tensor.dtype == torch.bool:
        return False
    return bool((tensor.isnan() | (tensor == _mark(tensor.dtype))).any())
