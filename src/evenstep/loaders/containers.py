"""Applies a function to the tensors in a nested batch of dicts, lists, tuples and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch


def map_leaves(value: Any, is_leaf: Callable[[Any], bool], change: Callable[[Any], Any]) -> Any:
    """Applies `change` to each nested value that passes `is_leaf`. Containers keep their types."""
    if is_leaf(value):
        return change(value)
    if isinstance(value, Mapping):
        changed = copy.copy(value) if isinstance(value, MutableMapping) else {}
        changed.update({key: map_leaves(each, is_leaf, change) for key, each in value.items()})
        return changed
    if isinstance(value, tuple | list):
        make = getattr(value, "_make", type(value))
        return make([map_leaves(each, is_leaf, change) for each in value])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        fields = {name: map_leaves(getattr(value, name), is_leaf, change) for name in names}
        return dataclasses.replace(value, **fields)
    return value


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    return map_leaves(value, torch.is_tensor, change)


def to_device(batch: Any, device: torch.device) -> Any:
    """Moves every tensor, and anything else that has a `to`."""

    def move(leaf: Any) -> Any:
        return leaf.to(device, non_blocking=True) if torch.is_tensor(leaf) else leaf.to(device)

    return map_leaves(batch, lambda value: hasattr(value, "to"), move)
