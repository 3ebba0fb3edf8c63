"""Notices attributes that change in training, and are in no checkpoint."""

import hashlib
import io
import pickle
import sys
from functools import cache
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from evenstep.clock.plan import Plan
from evenstep.sources.digest import digest
from evenstep.user_code import is_users

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
# Saved with the model, looked into by themselves, or without state.
_KNOWN_BY_IDENTITY = (nn.Module, nn.Parameter, FunctionType, MethodType, ModuleType, type, Plan)


class UnsavedState:
    def __init__(self, owners: list[Any], ignored: type) -> None:
        """`owners` have no `state_dict`, or are modules. One may come to hold an `ignored`."""
        self._parts = [part for owner in owners for part in _parts_of(owner)]
        self._ignored = ignored
        self._first = [_digests(part) for part in self._parts]

    def first_changed(self) -> str | None:
        for part, first in zip(self._parts, self._first, strict=True):
            for name, now in _digests(part, self._ignored).items():
                if now is None or first.get(name) != now:
                    return f"{type(part).__name__}.{name}"
        return None


class NewHooks(TorchFunctionMode):
    """Notices hooks that are put on tensors. Their closures may hold anything."""

    found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.found |= func in (
            torch.Tensor.register_hook,
            torch.Tensor.register_post_accumulate_grad_hook,
        )
        return func(*args, **(kwargs or {}))


def _parts_of(owner: Any) -> list[Any]:
    if not isinstance(owner, nn.Module):
        return [owner] if _is_users(owner) else []
    plain = (m for m in owner.modules() if type(m).get_extra_state is nn.Module.get_extra_state)
    return [*plain, *owner.parameters()]


def _is_users(part: Any) -> bool:
    return any(_is_users_module(base.__module__) for base in type(part).__mro__)


@cache
def _is_users_module(name: str) -> bool:
    path = getattr(sys.modules.get(name), "__file__", None)
    return path is not None and is_users(path)


def _digests(part: Any, ignored: type | tuple[()] = ()) -> dict[str, bytes | None]:
    attributes = dict(getattr(part, "__dict__", {}))
    if isinstance(part, nn.Module):
        attributes = {k: v for k, v in attributes.items() if k not in _OF_EVERY_MODULE}
    if not _is_users(part):  # a library's caches are its own, but a hook may set a rate
        public = {k: v for k, v in attributes.items() if not k.startswith("_")}
        attributes = {k: v for k, v in public.items() if isinstance(v, int | float | torch.Tensor)}
    elif isinstance(part, nn.Module) and (buffers := dict(part.named_buffers(recurse=False))):
        saved = part.state_dict()
        attributes |= {name: value for name, value in buffers.items() if name not in saved}
    return {k: _digest(v) for k, v in attributes.items() if not isinstance(v, ignored)}


class _Pickler(pickle.Pickler):
    """Its bytes are only compared, and never loaded."""

    def persistent_id(self, value: Any) -> int | str | None:
        if isinstance(value, _KNOWN_BY_IDENTITY):
            return id(value)
        return digest(value) if isinstance(value, torch.Tensor) else None


def _digest(value: Any) -> bytes | None:
    """None for what cannot be looked into, such as an open file."""
    file = io.BytesIO()
    try:
        _Pickler(file).dump(value)
    except Exception:
        return None
    return hashlib.sha256(file.getbuffer()).digest()
