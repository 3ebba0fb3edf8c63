"""Checks a user's object against one of the engine's protocols, and fills in what is optional.

In a protocol, an abstract method is required. Every other member is optional, and its body or
value is the default. A user's class needs no base class.
"""

import difflib
import inspect
import re
import types
from typing import Any, TypeVar, cast

from evenstep.errors import UserError

P = TypeVar("P")

# `evalute` and `metric` are this close to a member. `evaluator` and `loss_fn` are not.
_TYPO_SIMILARITY = 0.83
_LIBRARIES = ("builtins", "typing", "abc", "torch", "evenstep")


def with_defaults(instance: object, protocol: type[P], key: str) -> P:
    """Checks the object that the config's `key` made. The result has every member."""
    check_interface(instance, protocol, key)
    if protocol in type(instance).__mro__:
        return cast(P, instance)
    return cast(P, _WithDefaults(instance, protocol))


def declared(instance: object, protocol: type[P]) -> P:
    """Like `with_defaults`, for an object of which the protocol asks nothing."""
    return cast(P, _WithDefaults(instance, protocol))


def original(value: object) -> object:
    """The user's own object, from what `with_defaults` returned."""
    return value._instance if isinstance(value, _WithDefaults) else value


def class_name(value: object) -> str:
    return type(original(value)).__name__


def overrides(value: object, protocol: type, name: str) -> bool:
    """Whether the object has a member of its own in place of the protocol's default."""
    default = vars(protocol)[name]
    own = getattr(original(value), name, default)
    return getattr(own, "__func__", own) is not default


def check_interface(instance: object, protocol: type, key: str) -> None:
    """Refuses a missing method, one that takes other arguments, and a misspelt member."""
    owner = f"the {key} {type(instance).__name__}"
    members = {name: each for name, each in vars(protocol).items() if not name.startswith("_")}
    absent = [name for name in members if not overrides(instance, protocol, name)]
    for name, value in _own_members(instance).items():
        alike = [each for each in absent if callable(members[each]) == callable(value)]
        meant = difflib.get_close_matches(name, alike, 1, _TYPO_SIMILARITY)
        if meant and name not in members and not is_read(instance, name):
            raise UserError(
                f"{owner} defines {name}, which evenstep never uses. Did you mean {meant[0]}?\n"
                f"Rename it to {meant[0]} or, if it is a helper of your own, to _{name}."
            )
    for name, member in members.items():
        if not inspect.isfunction(member):
            continue
        arguments = list(inspect.signature(member).parameters)[1:]
        wanted = f"{name}({', '.join(arguments)})"
        is_required = getattr(member, "__isabstractmethod__", False)
        if name in absent and is_required:
            raise UserError(f"{owner} needs a method {wanted}.")
        if name not in absent and not _accepts(getattr(instance, name), arguments):
            raise UserError(
                f"{owner} has a {name} that cannot be called as {wanted}.\n"
                + ("Give it" if is_required else "Rename it, or make it a method with")
                + " these arguments, in this order."
            )


class _WithDefaults:
    """Passes everything on to the object, and answers from the protocol for what it lacks."""

    _instance: object
    _protocol: type

    def __init__(self, instance: object, protocol: type) -> None:
        vars(self).update(_instance=instance, _protocol=protocol)

    def __getattr__(self, name: str) -> Any:
        try:
            return getattr(self._instance, name)
        except AttributeError:
            default = getattr(self._protocol, name)
            return types.MethodType(default, self) if inspect.isfunction(default) else default

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._instance, name, value)


def _accepts(method: Any, arguments: list[str]) -> bool:
    if type(method).__module__.startswith("torchmetrics"):  # `self.metrics = MetricCollection()`
        return False
    try:
        bound = inspect.signature(method, follow_wrapped=False).bind(*arguments).arguments
    except TypeError:
        return False
    except ValueError:  # written in C, with no signature to read
        return True
    return all(name == value for name, value in bound.items() if name in arguments)


def _own_members(instance: object) -> dict[str, object]:
    """The public attributes that the user's classes add."""
    mro, classes = type(instance).__mro__, _own_classes(instance)
    inherited = {name for base in mro if base not in classes for name in vars(base)}
    defined = [(name, value) for base in classes for name, value in vars(base).items()]
    assigned = getattr(instance, "__dict__", {}).items() if classes else ()
    defined += [(name, value) for name, value in assigned if isinstance(value, str | int)]
    return {name: value for name, value in defined if name[0] != "_" and name not in inherited}


def _own_classes(instance: object) -> list[type]:
    return [c for c in type(instance).__mro__ if c.__module__.split(".")[0] not in _LIBRARIES]


def is_read(instance: object, name: str) -> bool:
    """Whether its classes use the attribute themselves, as far as their source shows."""
    try:
        source = "".join(map(inspect.getsource, _own_classes(instance)))
    except (OSError, TypeError):
        return True
    return re.search(rf"\.{re.escape(name)}\b(?!\s*=[^=])", source) is not None
