"""Makes the object that a node's `_target_` names.

Unlike `hydra.utils.instantiate` it checks the arguments first, and adds what the engine offers (the
plan, the seed, the dataset's size) to targets that name it. Lists and dicts arrive plain, unless
`_convert_: none` or an annotation asks for OmegaConf's.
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
from omegaconf import DictConfig, ListConfig, OmegaConf

from evenstep.config.hydra_runtime import escaped
from evenstep.config.trees import dotted, map_texts
from evenstep.config.typecheck import checked_arguments, hints_of, parameters_of
from evenstep.errors import UserError, nearest
from evenstep.names import is_under
from evenstep.secret_values import revealed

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
        if not tree.get("_recursive_", True):  # the target instantiates what is inside, or not
            return
    if isinstance(tree, dict | list):
        for name, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            check_arguments(value, f"{key}.{name}", offered)


def instantiate(
    tree: Any, key: str, offers: Offers | None = None, convert: str | None = None
) -> Any:
    """`convert` is the `_convert_` of a node above."""
    offers = offers or {}
    if isinstance(tree, list | tuple):
        return type(tree)(instantiate(v, f"{key}.{n}", offers, convert) for n, v in enumerate(tree))
    if not isinstance(tree, dict):
        return tree
    if not is_node(tree):
        return {name: instantiate(v, f"{key}.{name}", offers, convert) for name, v in tree.items()}
    target = target_of(tree, key)
    tree = map_texts(tree, lambda text, path: revealed(text, f"{key}.{dotted(path)}"))
    arguments = _arguments(tree, key, offers)
    positional, convert = tree.get("_args_", []), tree.get("_convert_", convert)
    if convert not in (None, "none", "partial", "object", "all"):
        raise UserError(f"{key}._convert_={convert}, but it must be none, partial, object or all.")
    if tree.get("_recursive_", True):
        arguments = instantiate(arguments, key, offers, convert)
        positional = instantiate(positional, key, offers, convert)
    elif convert is None:
        arguments = {name: _with_attributes(value) for name, value in arguments.items()}
    hints = hints_of(target)
    for name, value in arguments.items():
        if convert == "none" or hints.get(name) in (DictConfig, ListConfig):
            arguments[name] = _as_omegaconf(value)
    if convert == "none":
        positional = list(map(_as_omegaconf, positional))
    for name in parameters_of(target) or ():
        if name in offers and name not in arguments:
            arguments[name] = offers[name]()
    call = functools.partial(target, *positional, **arguments)
    if tree.get("_partial_"):
        return call
    with config_errors(key):
        return call()


class _Node(dict[str, Any]):
    """Code written for `_recursive_: false` reads `node.lr` as often as `node["lr"]`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def _with_attributes(value: Any) -> Any:
    if isinstance(value, dict):
        return _Node({name: _with_attributes(each) for name, each in value.items()})
    return list(map(_with_attributes, value)) if isinstance(value, list) else value


def _as_omegaconf(value: Any) -> Any:
    if not isinstance(value, dict | list):
        return value
    return OmegaConf.create(escaped(value), flags={"allow_objects": True})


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
    name = str(node["_target_"])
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
