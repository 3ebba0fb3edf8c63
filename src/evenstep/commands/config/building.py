"""Makes the object that a node's `_target_` names.

Unlike `hydra.utils.instantiate` it checks the arguments first, passes plain lists and dicts, and
adds what the engine offers (the plan, the seed, the dataset's size) to targets that name it.
"""

import functools
import importlib
import traceback
from collections.abc import Callable, Collection, Mapping
from typing import Any

from hydra.utils import get_object

from evenstep.commands.config.typecheck import checked_arguments, parameters_of
from evenstep.errors import UserError, nearest

Offers = Mapping[str, Callable[[], Any]]

_HYDRAS_KEYS = ("_target_", "_partial_", "_args_", "_convert_", "_recursive_")


def is_node(value: Any) -> bool:
    return isinstance(value, dict) and "_target_" in value


def check(tree: Any, key: str, offered: Collection[str] = ()) -> None:
    """Refuses what `build` would, short of calling anything."""
    if is_node(tree):
        _arguments(tree, key, offered)
    if isinstance(tree, dict | list):
        for name, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            check(value, f"{key}.{name}", offered)


def build(tree: Any, key: str, offers: Offers | None = None) -> Any:
    offers = offers or {}
    if isinstance(tree, list | tuple):
        return type(tree)(build(each, f"{key}.{n}", offers) for n, each in enumerate(tree))
    if not isinstance(tree, dict):
        return tree
    if not is_node(tree):
        return {name: build(each, f"{key}.{name}", offers) for name, each in tree.items()}
    target, arguments = target_of(tree, key), _arguments(tree, key, offers)
    if tree.get("_recursive_", True):
        arguments = build(arguments, key, offers)
    for name in parameters_of(target) or ():
        if name in offers and name not in arguments:
            arguments[name] = offers[name]()
    call = functools.partial(target, *build(tree.get("_args_", []), key, offers), **arguments)
    return call if tree.get("_partial_") else blaming(key, call)


def blaming(key: str, call: Callable[[], Any]) -> Any:
    try:
        return call()
    except UserError:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise UserError(
            f"{key} could not be built: {type(error).__name__}: {error}\n"
            f"Raised in {frame.filename}, line {frame.lineno}. HYDRA_FULL_ERROR=1 shows all."
        ) from error


def target_of(node: Any, key: str) -> Any:
    if not is_node(node):
        raise UserError(f"{key} needs a _target_: the dotted name of a class or a function.")
    name = str(node["_target_"])
    module_name, _, attribute = name.rpartition(".")
    try:
        module = importlib.import_module(module_name or name)
    except ModuleNotFoundError as error:
        if error.name == module_name and "." in module_name:  # a class's method, perhaps
            return blaming(key, lambda: get_object(name))
        raise UserError(
            f"{key}._target_={name}, but there is no module {error.name}.\n"
            "Install it, or run from the folder that holds it."
        ) from error
    if not callable(target := getattr(module, attribute, None)):
        known = [each for each in dir(module) if not each.startswith("_")]
        raise UserError(
            f"{key}._target_={name}, but {module.__name__} has no such class or function.\n"
            + nearest(attribute, known)
        )
    return target


def _arguments(node: dict[str, Any], key: str, offered: Collection[str]) -> dict[str, Any]:
    given = {name: value for name, value in node.items() if name not in _HYDRAS_KEYS}
    is_open = node.get("_partial_") or node.get("_args_")
    return checked_arguments(target_of(node, key), given, key, None if is_open else offered)
