"""Applies a function to the tensors in a nested batch of dicts, lists, tuples and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch


def map_leaves(value: Any, is_leaf: Callable[[Any], bool], change: Callable[[Any], Any]) -> Any:
    """Applies `change` to each nested value that passes `is_leaf`.

    A container in which nothing changes is returned as it is. Any other is copied, with its type
    and all its attributes, and its `__init__` is not run again.
    """
    if is_leaf(value):
        return change(value)
    if isinstance(value, Mapping):
        entries = dict(value)
    elif isinstance(value, tuple | list):
        entries = dict(enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        entries = {name: getattr(value, name) for name in names} | getattr(value, "__dict__", {})
    else:
        return value
    mapped = {key: map_leaves(each, is_leaf, change) for key, each in entries.items()}
    changed = {key: each for key, each in mapped.items() if each is not entries[key]}
    return with_entries(value, changed) if changed else value


def with_entries(container: Any, changed: dict[Any, Any]) -> Any:
    """A copy of a mapping, list, tuple or dataclass, with other values at some of its keys."""
    if isinstance(container, tuple):
        items = [changed.get(number, each) for number, each in enumerate(container)]
        return container._make(items) if hasattr(container, "_make") else type(container)(items)
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return {**container, **changed}
    result = copy.copy(container)
    if isinstance(container, MutableMapping) and not isinstance(container, dict):
        # Such a mapping keeps its entries in a dict, which the copy would share.
        vars(result).update({k: copy.copy(v) for k, v in vars(result).items() if type(v) is dict})
    for key, each in changed.items():
        if isinstance(container, MutableMapping | list):
            result[key] = each
        else:
            object.__setattr__(result, key, each)  # a frozen dataclass too
    return result


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    return map_leaves(value, torch.is_tensor, change)


def to_device(batch: Any, device: torch.device) -> Any:
    """Moves every tensor, and anything else that has a `to`."""

    def move(leaf: Any) -> Any:
        return leaf.to(device, non_blocking=True) if torch.is_tensor(leaf) else leaf.to(device)

    return map_leaves(batch, lambda value: hasattr(value, "to"), move)


def map_with_paths(
    value: Any, is_leaf: Callable[[Any], bool], change: Callable[[list[Any], Any], Any]
) -> Any:
    """`map_leaves` for a saved state. `change` also gets the keys that lead to the leaf."""

    def visit(value: Any, path: list[Any]) -> Any:
        if is_leaf(value):
            return change(path, value)
        if not isinstance(value, dict | list | tuple):
            return value
        entries = value if isinstance(value, dict) else dict(enumerate(value))
        mapped = {key: visit(each, [*path, key]) for key, each in entries.items()}
        changed = {key: each for key, each in mapped.items() if each is not entries[key]}
        return with_entries(value, changed) if changed else value

    return visit(value, [])


def with_values_at(state: Any, values: list[tuple[list[Any], Any]]) -> Any:
    """Puts values where the state holds None."""
    by_path = {tuple(path): value for path, value in values}
    return map_with_paths(state, lambda each: each is None, lambda at, _: by_path.get(tuple(at)))


def tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(value, note)
    return found
