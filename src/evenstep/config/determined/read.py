"""Reads a Determined config, and keeps track of which of its keys have been used."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from evenstep.errors import UserError
from evenstep.names import is_under
from evenstep.sources.formats.text import read_text

_MAX_DEPTH, _MAX_VALUES = 50, 100_000
_UNITS = ("records", "batches", "epochs")
_MOST_GRID_POINTS = 1000


@dataclass(frozen=True)
class Range:
    """A hyperparameter that is searched."""

    grid: list[float]  # its values in a grid search
    interval: tuple[float, float] | None = None
    is_log: bool = False


class Source:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._read: list[str] = []
        try:
            _check_size(path, text := read_text(path))
            self.tree = yaml.safe_load(text)
        except yaml.YAMLError as error:
            raise UserError(f"{path} is not valid YAML: {error}") from error
        known = ("searcher", "hyperparameters", "records_per_epoch")
        if not (isinstance(self.tree, dict) and self.tree.keys() & known):
            raise UserError(f"{path} is not a Determined experiment config: it has no searcher.")

    def peek(self, key: str) -> Any:
        value = self.tree
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def take(self, key: str) -> Any:
        self._read.append(key)
        return self.peek(key)

    def unread(self, above: str = "") -> list[str]:
        """The keys that nothing has used, each as high in the tree as it can be named."""
        found = []
        for name in self.peek(above) if above else self.tree:
            key = f"{above}.{name}" if above else str(name)
            is_partly_read = key == "hyperparameters" or any(
                is_under(k, (key,)) for k in self._read
            )
            if key not in self._read:
                descends = is_partly_read and isinstance(self.peek(key), dict)
                found += self.unread(key) if descends else [key]
        return found

    def refusal(self, key: str, wanted: str) -> UserError:
        return UserError(f"{self.path}: {key} is {self.peek(key)!r}, but it must be {wanted}.")

    def number(self, key: str, value: Any) -> float:
        """Takes text too, which is how PyYAML reads 1e-5."""
        try:
            if not isinstance(value, bool) and math.isfinite(number := float(value)):
                return value if isinstance(value, int) else number
        except (TypeError, ValueError):
            pass
        raise self.refusal(key, "a number")

    def count(self, key: str, least: int = 0) -> int | None:
        if (value := self.take(key)) is None:
            return None
        if (number := self.number(key, value)) != int(number) or number < least:
            raise self.refusal(key, f"a whole number, {least} or above")
        return int(number)

    def switch(self, key: str) -> bool | None:
        if not isinstance(value := self.take(key), bool | None):
            raise self.refusal(key, "true or false")
        return value

    def length(self, key: str) -> tuple[int, str] | None:
        """A count and its unit. A bare count is of batches."""
        if (value := self.take(key)) is None:
            return None
        if not isinstance(value, dict):
            return self.count(key) or 0, "batches"
        if len(value) != 1 or (unit := next(iter(value))) not in _UNITS:
            raise self.refusal(key, "one of records, batches or epochs, with a count")
        return self.count(f"{key}.{unit}") or 0, unit

    def hyperparameter(self, key: str) -> float | Range | None:
        if (value := self.take(key)) is None:
            return None
        if not isinstance(value, dict):
            return self.number(key, value)
        kind = value.get("type")
        if kind == "const":
            return self.number(f"{key}.val", value.get("val"))
        if kind == "categorical" and isinstance(value.get("vals"), list) and value["vals"]:
            return Range([self.number(f"{key}.vals", each) for each in value["vals"]])
        if kind not in ("int", "double", "log"):
            raise self.refusal(key, "a number, or of type const, categorical, int, double or log")
        low, high = (self.number(f"{key}.{end}", value.get(end)) for end in ("minval", "maxval"))
        count = self.count(f"{key}.count", 1) or 1
        if low > high or count > _MOST_GRID_POINTS or (kind == "log" and max(-low, high) > 30):
            raise self.refusal(
                key, f"a range from low to high, of {_MOST_GRID_POINTS} points at most"
            )
        shares = [0.5] if count == 1 else [n / (count - 1) for n in range(count)]
        points = [low, high, *(low + (high - low) * share for share in shares)]
        if kind == "log":
            base = self.number(f"{key}.base", value.get("base", 10))
            points = [base**exponent for exponent in points]
        rounded = [math.floor(p + 0.5) if kind == "int" else float(f"{p:.6g}") for p in points]
        ends = min(rounded[:2]), max(rounded[:2])
        return Range(list(dict.fromkeys(rounded[2:])), ends, kind == "log")


def _check_size(path: Path, text: str) -> None:
    """Counts the values that aliases stand for, without making them."""
    sizes: dict[str | None, float] = {}
    total: float = 0
    opened: list[tuple[str | None, float]] = []
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            sizes[event.anchor] = math.inf  # for an alias inside its own anchor
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = total - before
        total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > _MAX_DEPTH or total > _MAX_VALUES:
            raise UserError(
                f"{path} is past the limit of {_MAX_DEPTH} levels and {_MAX_VALUES:,} values, "
                "aliases included. Remove what is not the experiment's config."
            )
