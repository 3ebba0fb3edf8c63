"""Notices attributes of the user's objects that change in training, and are in no checkpoint."""

import hashlib
import io
import pickle
import sys
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from evenstep.clock.plan import Plan
from evenstep.sources.digest import digest
from evenstep.user_code import is_users

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
# Saved with the model, looked into by themselves, or without state.
_KNOWN_BY_IDENTITY = (nn.Module, nn.Parameter, FunctionType, MethodType, ModuleType, type, Plan)


class UnsavedState:
    def __init__(self, owners: list[Any], ignored: type) -> None:
        """`owners` have no `state_dict`, or are modules. One may come to hold an `ignored`."""
        parts = [p for o in owners for p in (o.modules() if isinstance(o, nn.Module) else [o])]
        self._owners = [part for part in parts if _may_hide_state(part)]
        self._ignored = ignored
        self._first = [_digests(owner) for owner in self._owners]

    def first_changed(self) -> str | None:
        for owner, first in zip(self._owners, self._first, strict=True):
            for name, now in _digests(owner, self._ignored).items():
                if now is None or first.get(name) != now:
                    return f"{type(owner).__name__}.{name}"
        return None


def _may_hide_state(owner: Any) -> bool:
    if isinstance(owner, nn.Module) and type(owner).get_extra_state != nn.Module.get_extra_state:
        return False
    files = (
        getattr(sys.modules.get(kind.__module__), "__file__", None) for kind in type(owner).__mro__
    )
    return any(map(is_users, filter(None, files)))


def _digests(owner: Any, ignored: type | tuple[()] = ()) -> dict[str, bytes | None]:
    attributes = dict(getattr(owner, "__dict__", {}))
    if isinstance(owner, nn.Module):
        attributes = {k: v for k, v in attributes.items() if k not in _OF_EVERY_MODULE}
        if buffers := dict(owner.named_buffers(recurse=False)):
            saved = owner.state_dict()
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
