"""Checks a user's object against one of the engine's protocols, and fills in what is optional.

In a protocol, an abstract method is required. Every other member is optional, and its body or
value is the default. A user's class needs no base class.
"""

import difflib
import dis
import inspect
import types
from collections.abc import Iterator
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
    for name, value in _unused_members(instance).items():
        alike = [each for each in absent if callable(members[each]) == callable(value)]
        meant = difflib.get_close_matches(name, alike, 1, _TYPO_SIMILARITY)
        if meant and name not in members:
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


def _unused_members(instance: object) -> dict[str, object]:
    """The public attributes of the user's classes that none of their methods reads."""
    mro = type(instance).__mro__
    own = [each for each in mro if each.__module__.split(".")[0] not in _LIBRARIES]
    inherited = {name for each in mro if each not in own for name in vars(each)}
    defined = [(name, value) for each in own for name, value in vars(each).items()]
    used: set[str] = set()
    for _, value in defined:
        value = value.fget if isinstance(value, property) else value
        if inspect.isfunction(value) and inspect.isfunction(function := inspect.unwrap(value)):
            used.update(_names_read(function.__code__))
    assigned = getattr(instance, "__dict__", {}).items() if own else ()
    defined += [(name, value) for name, value in assigned if isinstance(value, str | int)]
    return {name: v for name, v in defined if name[0] != "_" and name not in used | inherited}


def _names_read(code: types.CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):  # a comprehension or an inner function
            yield from _names_read(constant)
