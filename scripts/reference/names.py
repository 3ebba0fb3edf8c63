"""The page of public names: from each package's `__all__`, with signatures and docstrings."""

import ast
import dataclasses
import importlib
import inspect
import re
from functools import cached_property
from typing import Any, Protocol

from reference.docstrings import arguments_of, summary_of

_INTRODUCTION = """\
# Public names

The names on this page, their arguments, the [commands](commands.md) and the
[config keys](config.md) keep working in later releases. All else in `evenstep` is internal.
"""
# None stands for a package's `__all__`.
_MODULES = {
    "evenstep": None,
    **dict.fromkeys(f"evenstep.{name}" for name in ("training", "clock", "samplers", "sources")),
    "evenstep.sources.weights": ["weighted"],
    "evenstep.sources.cifar": ["read_cifar_batch", "read_cifar_names"],
    "evenstep.sources.idx": ["find_idx", "read_idx"],
    **dict.fromkeys(f"evenstep.{name}" for name in ("augment", "loaders", "callbacks", "tracking")),
    "evenstep.tracking.wandb_logger": ["Wandb"],
    "evenstep.tracking.tensorboard_logger": ["TensorBoard"],
    "evenstep.tracking.mlflow_logger": ["MLflow"],
    "evenstep.errors": ["UserError", "nearest", "require_at_least", "missing_extra"],
}
# Beside the protocols, the classes whose members users call or override. None is all of them.
_MEMBERS = {
    **dict.fromkeys(("Steps", "Context", "Augment", "Place")),
    "Feed": ["read", "deliver"],
    "Plan": ["to_steps", "to_position"],
    "Schedule": ["resolve"],
    "evenstep.training.Step": ["backward", "optimize"],
}
_MADE_BY_THE_ENGINE = ("evenstep.training.Context", "evenstep.training.Step")


def page() -> str:
    parts = [_INTRODUCTION]
    for module_name, names in _MODULES.items():
        module = importlib.import_module(module_name)
        parts.append(f"## `{module_name}`\n")
        for name in names or module.__all__:
            parts += _entry(module_name, name, getattr(module, name))
    return "\n".join(parts)


def _entry(module: str, name: str, thing: Any) -> list[str]:
    is_protocol = isinstance(thing, type) and Protocol in thing.__bases__
    is_error = isinstance(thing, type) and issubclass(thing, Exception)
    parts = [f"### `{name}`\n"]
    if not (is_protocol or is_error or f"{module}.{name}" in _MADE_BY_THE_ENGINE):
        parts.append(f"```python\n{_signature(name, thing)}\n```\n")
    parts.append(f"{summary_of(thing)}\n")
    if arguments := arguments_of(thing):
        parts.append("".join(f"- `{argument}`: {text}\n" for argument, text in arguments.items()))
    key = name if name in _MEMBERS else f"{module}.{name}"
    if is_protocol or key in _MEMBERS:
        own = [*inspect.get_annotations(thing), *vars(thing)]
        members = _MEMBERS.get(key) or [m for m in dict.fromkeys(own) if not m.startswith("_")]
        rows = [f"| {_member(thing, member)} |\n" for member in members if member not in arguments]
        parts.append("| Member | Meaning |\n|---|---|\n" + "".join(rows))
    return parts


def _member(owner: type, name: str) -> str:
    member = inspect.getattr_static(owner, name, None)
    if inspect.isfunction(member):
        shown = f"{name}({', '.join(list(inspect.signature(member).parameters)[1:])})"
    else:
        shown = name
    if inspect.isfunction(member) or isinstance(member, property | cached_property):
        meaning = " ".join(summary_of(member).split())
    else:  # an attribute has a comment above it or beside it
        pattern = rf"(?m)((?:^    # .*\n)*)^    {name}\b[^#\n]*(# .*)?"
        found = re.search(pattern, inspect.getsource(owner))
        meaning = " ".join(f"{found[1]} {found[2] or ''}".replace("#", "").split()) if found else ""
    if not meaning:
        raise ValueError(f"{owner.__name__}.{name} needs a docstring or a comment")
    return f"`{shown}` | {meaning[0].upper()}{meaning[1:].replace('|', '&#124;')}"


def _signature(name: str, thing: Any) -> str:
    """From the source, whose annotations read the same under every version of Python."""
    owner = next((c for c in getattr(thing, "__mro__", ()) if "__init__" in vars(c)), thing)
    if owner is object or (owner is not thing and Protocol in owner.__bases__):
        return f"{name}()"
    node: Any = ast.parse(inspect.getsource(owner)).body[0]
    if dataclasses.is_dataclass(owner):
        fields = [line for line in node.body if isinstance(line, ast.AnnAssign)]
        arguments, result = ", ".join(map(ast.unparse, fields)), ""
    elif isinstance(node, ast.ClassDef):
        init = next(line for line in node.body if getattr(line, "name", "") == "__init__")
        arguments, result = re.sub(r"^self(, )?", "", ast.unparse(init.args)), ""
    else:
        arguments, result = ast.unparse(node.args), f" -> {ast.unparse(node.returns)}"
    if len(line := f"{name}({arguments}){result}") <= 90:
        return line
    each = re.split(r", (?=\*|\w+[:=])", arguments)
    return f"{name}(\n" + "".join(f"    {argument},\n" for argument in each) + f"){result}"
