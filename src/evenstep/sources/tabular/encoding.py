"""Turns columns into a model's inputs, by what the training rows alone say of them.

An encoding is plain JSON, which `run.json` and an export keep. Each of its `columns` gives inputs:

- One with a `mean` and a `std` gives `(value - mean) / std`, or 0 for a missing value. With
  `flags_missing` it gives one more, which is 1 for a missing value.
- One with `categories` gives a 0 or 1 for each. A missing value is the category "", and a value
  that is not listed gives only zeros.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from evenstep.errors import UserError
from evenstep.refusals import refuse
from evenstep.sources.advice import listed, setting
from evenstep.sources.formats.numbers import NumberReader, parse_number, shows_decimal_comma
from evenstep.sources.tabular.cells import Cells, category

FORMAT = 1
MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "<NA>", "null", "NULL", "?")
_MOST_CATEGORIES, _LEAST_ROWS = 100, 5  # in a column, and for a category where it has many
_FEW_CATEGORIES = 20
_MOSTLY = 0.9
_MOST_INPUTS = 2**31  # of all rows together: 8 GB
_CODE = re.compile(r"0\d+")  # such as a postcode

Encoding = dict[str, Any]
Column = dict[str, Any]


def fit(cells: Cells, headings: Sequence[str], asked: dict[str, Any]) -> Encoding:
    """`asked` has the config's `numeric`, `categorical` and `missing`."""
    missing = [*MISSING, *asked["missing"]]
    numeric = [
        heading
        for heading in headings
        if heading in asked["numeric"]
        or (heading not in asked["categorical"] and _holds_numbers(cells, heading, missing))
    ]
    numbers = dict(zip(numeric, read_numbers(cells, numeric, missing), strict=True))
    columns, left_out = [], []
    for heading in headings:
        if heading in numbers:
            column = _scaling(numbers[heading])
        else:
            column = _categories(cells.columns[heading], missing, heading in asked["categorical"])
        if column is None:
            left_out.append(heading)
        else:
            columns.append({"name": heading, **column})
    if not columns:
        raise UserError(f"{cells.name} has no column to learn from, beside its labels and ids.")
    return {
        "format": FORMAT,
        "asked": asked,
        "missing": missing,
        "columns": columns,
        "left_out": left_out,
    }


def width(encoding: Encoding) -> int:
    return sum(map(_width, encoding["columns"]))


def encode(cells: Cells, encoding: Encoding) -> np.ndarray:
    columns, missing, rows = encoding["columns"], encoding["missing"], len(cells.places)
    if rows * width(encoding) > _MOST_INPUTS:
        raise UserError(
            f"{cells.name} would be {rows:,} rows of {width(encoding):,} inputs, and the limit is "
            "8 GB.\nLeave columns out with dataset.ignore, or write a dataset of your own."
        )
    headings = [cells.heading(column["name"], "the model takes") for column in columns]
    numeric = [name for name, column in zip(headings, columns, strict=True) if "mean" in column]
    numbers = read_numbers(cells, numeric, missing)
    inputs, at = np.zeros((rows, width(encoding)), np.float32), 0
    for heading, column in zip(headings, columns, strict=True):
        if "mean" in column:
            values = next(numbers)
            inputs[:, at] = np.nan_to_num((values - column["mean"]) / column["std"])
            if column["flags_missing"]:
                inputs[:, at + 1] = np.isnan(values)
        else:
            texts = cells.columns[heading]
            known = {name: number for number, name in enumerate(column["categories"])}
            code_of = {text: known.get(_category(text, missing), -1) for text in set(texts)}
            codes = np.array([code_of[text] for text in texts])
            inputs[np.flatnonzero(codes >= 0), at + codes[codes >= 0]] = 1
        at += _width(column)
    return inputs


def unknown_values(cells: Cells, encoding: Encoding, inputs: np.ndarray) -> list[str]:
    """Notes on cells of a kind that training never saw. A column of nothing else is refused."""
    notes, at, missing = [], 0, encoding["missing"]
    for column in encoding["columns"]:
        texts = cells.columns[cells.heading(column["name"], "the model takes")]
        if "mean" in column:
            unknown = [] if column["flags_missing"] else [text for text in texts if text in missing]
        else:
            rows = np.flatnonzero(~inputs[:, at : at + _width(column)].any(1))
            unknown = [texts[row] for row in rows] if column["lists_all"] else []
        at += _width(column)
        if unknown:
            notes.append(
                f"In `{column['name']}`, {len(unknown):,} of {len(texts):,} rows have a value that "
                f"no training row had, such as {unknown[0]!r}."
            )
            if len(unknown) == len(texts) >= _LEAST_ROWS:
                refuse(
                    "files",
                    f"{cells.name}: {notes[-1]}\nWrite the column as the training set does.",
                )
    return notes


def describe(encoding: Encoding) -> list[str]:
    """For the plan."""
    numeric = [column["name"] for column in encoding["columns"] if "mean" in column]
    others = [f"{c['name']} ({_width(c)})" for c in encoding["columns"] if "mean" not in c]
    groups = {"Numeric columns": numeric, "Categorical columns": others}
    groups["Left out, as constants or as texts that hardly ever repeat"] = encoding["left_out"]
    return [f"{name}: {listed(members, 12)}." for name, members in groups.items() if members]


def read_numbers(
    cells: Cells, headings: Sequence[str], missing: Sequence[str]
) -> Iterator[np.ndarray]:
    """For each column, with NaN where a value is missing."""
    commas = (text for name in headings for text in cells.columns[name] if "," in text)
    has_decimal_comma = any(map(shows_decimal_comma, commas))
    reader, gaps = NumberReader(has_decimal_comma), dict.fromkeys(missing, math.nan)
    for heading in headings:
        texts, values = cells.columns[heading], None
        with suppress(ValueError):  # most columns need no more than this, which is far quicker
            values = None if has_decimal_comma else np.array([gaps.get(t, t) for t in texts], float)
        if values is None or np.isinf(values).any():
            known = dict(gaps)
            for text, place in zip(texts, cells.places, strict=True):
                if text not in known:
                    known[text] = _number(reader, text, f"{place}, column `{heading}`")
            values = np.array([known[text] for text in texts])
        yield values


def _number(reader: NumberReader, text: str, place: str) -> float:
    if not math.isfinite(_parsed(text)):
        raise UserError(
            f"{place}: {text!r} is not a number, and the column is numeric.\nIf it stands "
            f"for a missing value, set {setting('dataset.missing', [text])}. If the column holds "
            "categories, name it in dataset.categorical."
        )
    return reader.number(text, place)


def _parsed(text: str) -> float:
    """NaN for what is no number."""
    with suppress(ValueError):
        return float(text)
    return math.nan if (number := parse_number(text)) is None else number


def _holds_numbers(cells: Cells, heading: str, missing: Sequence[str]) -> bool:
    """Also if a few cells are no numbers, which is then refused, and not taken for categories."""
    counts = Counter(cells.columns[heading])
    for text in missing:
        del counts[text]
    numbers = [text for text in counts if not math.isnan(_parsed(text))]
    if any(map(_CODE.fullmatch, numbers)):
        return False
    if len(numbers) == len(counts):
        return True
    return len(numbers) > _FEW_CATEGORIES and len(numbers) >= _MOSTLY * len(counts)


def _scaling(values: np.ndarray) -> Column | None:
    present = values[~np.isnan(values)]
    flags_missing = len(present) < len(values)
    if not len(present) or (present.min() == present.max() and not flags_missing):
        return None
    std = float(present.std()) if present.min() < present.max() else 1.0
    return {"mean": float(present.mean()), "std": std, "flags_missing": flags_missing}


def _categories(texts: list[str], missing: Sequence[str], is_asked_for: bool) -> Column | None:
    counts: Counter[str] = Counter()
    for text, count in Counter(texts).items():
        counts[_category(text, missing)] += count
    names = sorted(counts, key=lambda name: (-counts[name], name))
    if len(names) > _FEW_CATEGORIES and not is_asked_for:
        names = [name for name in names[:_MOST_CATEGORIES] if counts[name] >= _LEAST_ROWS]
    is_telling = names and len(counts) > 1 and (is_asked_for or max(counts.values()) > 1)
    return (
        {"categories": sorted(names), "lists_all": len(names) == len(counts)}
        if is_telling
        else None
    )


def _category(text: str, missing: Sequence[str]) -> str:
    return "" if text in missing else category(text)


def _width(column: Column) -> int:
    return 1 + column["flags_missing"] if "mean" in column else len(column["categories"])
