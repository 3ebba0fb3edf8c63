"""Makes the object that a node's `_target_` names.

Unlike `hydra.utils.instantiate` it checks the arguments first, passes plain lists and dicts, and
adds what the engine offers (the plan, the seed, the dataset's size) to targets that name it.
"""

import functools
import logging
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from hydra.utils import get_object

from evenstep.config.identity import current_target
from evenstep.config.trees import is_under
from evenstep.config.typecheck import checked_arguments, parameters_of
from evenstep.errors import UserError, nearest

Offers = Mapping[str, Callable[[], Any]]

_HYDRA_KEYS = ("_target_", "_partial_", "_args_", "_convert_", "_recursive_")

# Hydra logs a failed look-up before it raises, and `target_of` reports it better.
logging.getLogger("hydra.utils").disabled = True


def is_node(value: Any) -> bool:
    return isinstance(value, dict) and "_target_" in value


def check_arguments(tree: Any, key: str, offered: Collection[str] = ()) -> None:
    """Refuses what `instantiate` would, without calling anything."""
    if is_node(tree):
        _arguments(tree, key, offered)
    if isinstance(tree, dict | list):
        for name, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            check_arguments(value, f"{key}.{name}", offered)


def instantiate(tree: Any, key: str, offers: Offers | None = None) -> Any:
    offers = offers or {}
    if isinstance(tree, list | tuple):
        return type(tree)(instantiate(each, f"{key}.{n}", offers) for n, each in enumerate(tree))
    if not isinstance(tree, dict):
        return tree
    if not is_node(tree):
        return {name: instantiate(each, f"{key}.{name}", offers) for name, each in tree.items()}
    target, arguments = target_of(tree, key), _arguments(tree, key, offers)
    if tree.get("_recursive_", True):
        arguments = instantiate(arguments, key, offers)
    for name in parameters_of(target) or ():
        if name in offers and name not in arguments:
            arguments[name] = offers[name]()
    call = functools.partial(target, *instantiate(tree.get("_args_", []), key, offers), **arguments)
    if tree.get("_partial_"):
        return call
    with config_errors(key):
        return call()


@contextmanager
def config_errors(key: str) -> Iterator[None]:
    """Reports an exception from the user's code as a mistake under this config key."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        frame = next(each for each in reversed(frames) if not each.filename.startswith("<frozen"))
        where = error if isinstance(error, SyntaxError) else frame
        raise UserError(
            f"{key} could not be built: {type(error).__name__}: {error}\n"
            f"Raised in {where.filename}, line {where.lineno}. HYDRA_FULL_ERROR=1 shows all."
        ) from error


def target_of(node: Any, key: str) -> Any:
    if not is_node(node):
        raise UserError(f"{key} needs a _target_: the dotted name of a class or a function.")
    name = current_target(str(node["_target_"]))
    module_name, _, attribute = name.rpartition(".")
    try:
        target = get_object(name)
    except (ImportError, ValueError) as error:
        cause = error.__cause__
        if module_name in sys.modules:
            # Hydra prefers attributes, so it misses a module that a function of its name hides,
            # as in `torchvision.models.alexnet.AlexNet`.
            target = getattr(sys.modules[module_name], attribute, None)
        elif isinstance(cause, ModuleNotFoundError) and is_under(name, (str(cause.name),)):
            raise UserError(
                f"{key}._target_={name}, but there is no module {cause.name}.\n"
                "Install it, or run from the folder that holds it."
            ) from error
        else:
            with config_errors(key):
                raise cause or error from None
    if isinstance(target, ModuleType):
        raise UserError(f"{key}._target_={name} is a module. Name a class in it: {name}.CLASS")
    if not callable(target):
        known = [each for each in dir(sys.modules.get(module_name)) if not each.startswith("_")]
        raise UserError(
            f"{key}._target_={name}, but {module_name} has no such class or function.\n"
            + nearest(attribute, known)
        )
    return target


def _arguments(node: dict[str, Any], key: str, offered: Collection[str]) -> dict[str, Any]:
    given = {name: value for name, value in node.items() if name not in _HYDRA_KEYS}
    is_open = node.get("_partial_") or node.get("_args_")
    return checked_arguments(target_of(node, key), given, key, None if is_open else offered)
