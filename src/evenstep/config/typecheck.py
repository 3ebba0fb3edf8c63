"""Checks a config's values against the type annotations of whatever receives them."""

import dataclasses
import inspect
import math
import re
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import torch

from evenstep.config.job import FACT, PRETRAINED
from evenstep.errors import UserError, nearest

_SCALARS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_UNIONS = (typing.Union, types.UnionType)


class _Mismatch(Exception):
    pass


def checked_arguments(
    target: Callable[..., Any], given: Mapping[str, Any], key: str, supplied: Collection[str] | None
) -> dict[str, Any]:
    """The arguments, converted to the types that the target wants.

    `supplied` names those that the engine will add. None means that any may still be missing.
    """
    parameters = parameters_of(target)
    if parameters is None:
        return dict(given)
    named = {n: p for n, p in parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    prefix, hints = f"{key}." if key else "", hints_of(target)
    arguments, target_name = dict(given), getattr(target, "__name__", "the target")
    for name, value in given.items():
        if name not in named and not takes_any:
            advice = nearest(str(name), named.keys() - set(supplied or ()), prefix)
            owner = f"an argument of {target_name}"
            owner = "a key of this config" if dataclasses.is_dataclass(target) else owner
            if key and not dataclasses.is_dataclass(target):
                extra = [f"'~{prefix}{each}'" for each in given if each not in named]
                advice += f" To drop what a config file set, add {' '.join(extra)}"
            raise UserError(f"{prefix}{name} is not {owner}.\n{advice}")
        if name in named and not (value is None and named[name].default is None):
            arguments[name] = conform(value, hints.get(name, Any), prefix + name)
    for name, parameter in named.items():
        is_given = supplied is None or name in given or name in supplied
        if parameter.default is parameter.empty and not is_given:
            raise UserError(
                f"{prefix}{name} is missing, and {target_name} needs it.\n"
                f"Add it to the config file, or write +{prefix}{name}=..."
            )
    return arguments


def parameters_of(target: Callable[..., Any]) -> Mapping[str, inspect.Parameter] | None:
    try:
        return inspect.signature(target).parameters
    except (TypeError, ValueError):  # written in C
        return None


def conform(value: Any, annotation: Any, key: str) -> Any:
    """An annotation that a config could not express accepts anything."""
    is_built = isinstance(value, dict) and "_target_" in value
    if is_built or (isinstance(value, str) and (FACT.search(value) or PRETRAINED.match(value))):
        return value
    try:
        return _converted(value, annotation, key)
    except _Mismatch:
        shown = "null" if value is None else str(value).lower() if type(value) is bool else value
        if isinstance(value, str) and re.fullmatch(r"[-+\d._e]+|true|false|null", value):
            shown = f'"{value}", which is text (remove any quotes)'
        raise UserError(f"{key}={shown}, but it must be {_described(annotation)}.") from None


def _converted(value: Any, annotation: Any, key: str) -> Any:
    origin, members = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin in _UNIONS:
        # Text last, since it would take a number too.
        for member in sorted(members, key=lambda m: (m is not type(None), m is str)):
            with suppress(_Mismatch):
                return _converted(value, member, key)
    elif origin is Literal:
        if value in members:
            return value
    elif origin in _SCALARS:
        return _scalar(value, origin)
    elif origin in (list, tuple, Sequence):
        return _sequence(value, origin, members, key)
    elif origin in (dict, Mapping):
        if isinstance(value, dict):
            member = members[1] if members else Any
            return {name: conform(each, member, f"{key}.{name}") for name, each in value.items()}
    elif isinstance(origin, type) and dataclasses.is_dataclass(origin):
        if isinstance(value, dict):
            return origin(**checked_arguments(origin, value, key, ()))
    elif origin is type(None):
        if value is None:
            return None
    elif origin is not torch.Tensor:
        return value
    raise _Mismatch


def _scalar(value: Any, kind: type) -> Any:
    is_number = type(value) in (int, float) and not math.isnan(value)
    if kind is float and is_number:
        return value
    if kind is int and is_number and math.isfinite(value) and value == int(value):
        return int(value)
    if kind is str and is_number:
        return str(value)
    if kind is not float and type(value) is kind:
        return value
    raise _Mismatch


def _sequence(value: Any, origin: Any, members: tuple[Any, ...], key: str) -> Any:
    is_fixed = origin is tuple and members and members[-1] is not Ellipsis
    if not isinstance(value, list) or (is_fixed and len(value) != len(members)):
        raise _Mismatch
    kinds = members if is_fixed else [members[0] if members else Any] * len(value)
    items = [conform(each, kinds[n], f"{key}.{n}") for n, each in enumerate(value)]
    return tuple(items) if origin is tuple else items


def _described(annotation: Any) -> str:
    origin, members = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin in _UNIONS:
        return " or ".join(dict.fromkeys(_described(m) for m in members if m is not torch.Tensor))
    if origin is Literal:
        return f"one of {', '.join(map(str, members))}"
    if origin is tuple and members and members[-1] is not Ellipsis:
        return f"a list of {len(members)}"
    if origin in (list, tuple, Sequence):
        return "a list"
    return "null" if origin is type(None) else _SCALARS.get(origin, "a set of keys and values")


def hints_of(target: Any) -> dict[str, Any]:
    is_plain_class = isinstance(target, type) and not dataclasses.is_dataclass(target)
    try:
        return typing.get_type_hints(
            target.__init__ if is_plain_class else target, include_extras=True
        )
    except Exception:  # names that exist only for a type checker
        return {}
