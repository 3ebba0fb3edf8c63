"""The page of config keys: from the files of `conf/`, their comments, and their targets."""

import dataclasses
import inspect
import json
import re
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from reference.docstrings import arguments_of, plain_type

from evenstep.config.groups import description, groups
from evenstep.config.identity import FREE_AT_RESUME, NOTED_AT_RESUME
from evenstep.config.instantiate import is_node, target_of
from evenstep.config.settings import Settings

_INTRODUCTION = """\
# Config keys

Pick a group's file with `group=choice`, set a key with `key=value`, and add one with `+key=value`.
`evenstep train --cfg job` prints the composed config. A [duration](schedules.md#durations) is a
number with its unit, such as `3epochs`. `${data:...}` is found in the training set, and
`${pretrained:...}` is asked of a [pretrained model](models.md#pretrained-models).
"""
_SET_OTHER_KEYS = ("experiment", "debug")
_LINE = re.compile(r"( *)(\w+):(.*?)(?:  # (.*))?")
Row = tuple[str, str, str, str]  # the key, its default, its type and its meaning


def page(conf: Path) -> str:
    shared = list(_rows(conf / "config.yaml", ""))
    choices_of = {name: choices for name, choices in groups([conf]).items() if name != "local"}
    in_a_group = [row for row in shared if "." in row[0] and row[0].split(".")[0] in choices_of]
    known = {key: (kind, meaning) for key, _, kind, meaning in shared}
    parts = [
        _INTRODUCTION,
        "## Top-level keys\n",
        _table([r for r in shared if r not in in_a_group], known),
    ]
    for group, choices in sorted(choices_of.items()):
        parts.append(f"## {group}\n")
        if common := [row for row in in_a_group if row[0].startswith(f"{group}.")]:
            parts += ["Every choice has these keys:\n", _table(common, known)]
        rows = {
            name: [] if group in _SET_OTHER_KEYS else list(_rows(path, f"{group}."))
            for name, path in choices.items()
        }
        for key, _, kind, meaning in (row for own in rows.values() for row in own):
            if meaning:
                known.setdefault(key, (kind, meaning))
        for name, path in choices.items():
            parts += [f"### {group}={name}\n", f"{_about(path)}\n", _table(rows[name], known)]
    parts.append("## What a resume may change\n")
    for how, keys in (("Freely", FREE_AT_RESUME), ("With a note", NOTED_AT_RESUME)):
        parts.append(f"{how}: {', '.join(f'`{key}`' for key in sorted(keys))}.\n")
    parts.append("So may `best.metric` and `best.mode`, until there is a best.\n")
    return "\n".join(filter(None, parts))


def _about(path: Path) -> str:
    """The comment at the file's top, and the choices that it builds on."""
    lines = (line for line in path.read_text().splitlines() if "@package" not in line)
    text = " ".join(re.findall(r"(?m)^# (.*)", re.match(r"(#.*\n)*", "\n".join(lines) + "\n")[0]))
    content = yaml.safe_load(path.read_text()) or {}
    bases = [
        name for name in content.get("defaults", ()) if isinstance(name, str) and name != "_self_"
    ]
    return (text or description(path)) + "".join(
        f" It has the keys of `{name.split('@')[0]}`{' under `base`' * ('@' in name)}."
        for name in bases
    )


def _table(rows: list[Row], known: dict[str, tuple[str, str]]) -> str:
    lines = ["| Key | Default | Type | Meaning |", "|---|---|---|---|"]
    for key, default, kind, meaning in rows:
        fallback = known.get(key, ("", ""))
        if not (meaning := meaning or fallback[1]):
            raise ValueError(f"{key} needs a comment in conf/, or a line in its target's docstring")
        cells = f"`{key}`", f"`{default}`", kind or fallback[0], _as_markdown(meaning)
        lines.append(f"| {' | '.join(cell.replace('|', '&#124;') for cell in cells)} |")
    return "\n".join(lines) + "\n" if rows else ""


def _as_markdown(comment: str) -> str:
    return (
        re.sub(r"(?<![`\w])(_target_|\{.*\}|\[.*\])(?!`)", r"`\1`", comment)
        if "`" not in comment
        else comment
    )


def _rows(path: Path, prefix: str) -> Iterator[Row]:
    prefix = "" if "@package _global_" in path.read_text() else prefix
    content, comments = yaml.safe_load(path.read_text()) or {}, _comments(path, prefix)
    splits = ("train", "val", "test") if prefix == "dataset." else ()

    def under(node: dict[str, Any], at: str, owner: Any) -> Iterator[Row]:
        owner = node if is_node(node) else owner
        for name, value in node.items():
            if name == "defaults" or name.startswith("_") or (name in splits and at == prefix):
                continue
            if (
                isinstance(value, dict)
                and value
                and f"{at}{name}" not in ("search.space", "dataset.collate")
            ):
                yield from under(value, f"{at}{name}.", None)
                continue
            kind, meaning = _argument(owner, name)
            if not meaning:
                kind, meaning = _setting(f"{at}{name}")
            meaning = _for_yaml(meaning) or comments.get(f"{at}{name}", "")
            if not meaning and is_node(node) and node["_target_"].startswith("torch."):
                meaning = f"passed to `{node['_target_']}`"
            yield f"{at}{name}", _written(value), kind, meaning

    return under(content, prefix, content.get("train") if splits else None)


def _comments(path: Path, prefix: str) -> dict[str, str]:
    """By key: the comment at the end of its line."""
    comments, names = {}, list[str]()
    for line in filter(None, map(_LINE.fullmatch, path.read_text().splitlines())):
        names[len(line[1]) // 2 :] = [line[2]]
        comments[prefix + ".".join(names)] = line[4] or ""
    return comments


def _argument(node: Any, name: str) -> tuple[str, str]:
    """Its type and its meaning, if the node's target is ours and takes it."""
    if not is_node(node) or not node["_target_"].startswith("evenstep"):
        return "", ""
    target = target_of(node, name)
    if (parameter := inspect.signature(target).parameters.get(name)) is None:
        return "", ""
    return plain_type(parameter.annotation), arguments_of(target).get(name, "")


def _setting(key: str) -> tuple[str, str]:
    """The type and any documented meaning of a key that the engine reads itself."""
    kind: Any = Settings
    for name in key.split("."):
        owner = next(filter(dataclasses.is_dataclass, [kind, *typing.get_args(kind)]), None)
        if owner is None or name not in (
            hints := typing.get_type_hints(owner, include_extras=True)
        ):
            return "", ""
        kind = hints[name]
    return plain_type(kind), arguments_of(owner).get(name, "")


def _for_yaml(meaning: str) -> str:
    words = {"None": "`null`", "True": "`true`", "False": "`false`"}
    return re.sub(r"\w+", lambda word: words.get(word[0], word[0]), meaning).removesuffix(".")


def _written(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value).replace('"', "")
    return text if len(text) < 60 else f"{text[:56]} ..."
