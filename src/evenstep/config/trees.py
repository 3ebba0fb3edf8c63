"""A config as plain dicts and lists."""

from collections.abc import Callable, Iterator
from typing import Any

Config = dict[str, Any]
KeyPath = tuple[str | int, ...]


def leaves(tree: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(tree, dict | list) and tree:
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(value, (*path, key))
    else:
        yield path, tree


def map_texts(tree: Any, change: Callable[[str, KeyPath], Any], path: KeyPath = ()) -> Any:
    if isinstance(tree, dict):
        return {key: map_texts(value, change, (*path, key)) for key, value in tree.items()}
    if isinstance(tree, list):
        return [map_texts(value, change, (*path, n)) for n, value in enumerate(tree)]
    return change(tree, path) if isinstance(tree, str) else tree


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def flatten(tree: Config) -> Config:
    """Each leaf by its dotted key."""
    return {dotted(path): value for path, value in leaves(tree)}
