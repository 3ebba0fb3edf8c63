"""Reads docstrings and annotations."""

import inspect
import re
import types
import typing
from typing import Any

from evenstep.clock.durations import DurationText

_NAMES = {int: "integer", float: "number", str: "text", bool: "true or false", type(None): "null"}
_NAMES |= {dict: "mapping", list: "list", tuple: "list"}


def summary_of(thing: Any) -> str:
    """Its docstring without the arguments."""
    return re.sub(r"(?ms)^Args:\n.*?(?=^\S|\Z)", "", inspect.getdoc(thing) or "").strip()


def arguments_of(thing: Any) -> dict[str, str]:
    section = re.search(r"(?ms)^Args:\n(.*?)(?=^\S|\Z)", inspect.getdoc(thing) or "")
    entries = re.findall(r"(?ms)^    \**(\w+): (.*?)(?=^    \S|\Z)", section[1] if section else "")
    return {name: " ".join(text.split()) for name, text in entries}


def plain_type(annotation: Any) -> str:
    """In the words of a config."""
    if annotation == DurationText:
        return "duration"
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return ", ".join(f"`{part}`" for part in parts)
    if origin in (typing.Union, types.UnionType):
        return ", ".join(dict.fromkeys(filter(None, map(plain_type, parts))))
    return _NAMES.get(origin or annotation, "list" if "Sequence" in str(annotation) else "")
