"""Finds objects of some kind inside a user's object, such as the generators of a dataset."""

import functools
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

_MAX_DEPTH = 12
_MAX_ITEMS = 256  # of one list or dict; the rest are taken to be records
_MAX_OBJECTS = 20_000
_OPAQUE = (str, bytes, int, float, type(None), type, types.ModuleType)


def find_inside(root: object, is_wanted: Callable[[Any], bool]) -> dict[str, Any]:
    """The wanted objects by their paths, nearest first, in an order that is always the same."""
    found, seen = {}, {id(root)}
    level: list[tuple[str, object]] = [("", root)]
    for _ in range(_MAX_DEPTH):
        parents, level = level, []
        for path, parent in parents:
            for name, child in _children(parent):
                if isinstance(child, _OPAQUE) or id(child) in seen or len(seen) > _MAX_OBJECTS:
                    continue
                seen.add(id(child))
                if is_wanted(child):
                    found[f"{path}{name}"] = child
                else:
                    level.append((f"{path}{name}.", child))
    return found


def _children(value: object) -> Iterator[tuple[object, object]]:
    if isinstance(value, dict):
        yield from itertools.islice(value.items(), _MAX_ITEMS)
    elif isinstance(value, list | tuple):
        yield from enumerate(value[:_MAX_ITEMS])
    elif isinstance(value, functools.partial):
        yield from {"func": value.func, "args": value.args, "keywords": value.keywords}.items()
    elif isinstance(value, types.MethodType):
        yield "self", value.__self__
    elif not type(value).__module__.startswith("logging"):  # a logger leads to every open log
        yield from list(getattr(value, "__dict__", {}).items())
