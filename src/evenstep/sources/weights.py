"""Reads the weights of `sampler=weighted` from a list, a file or the dataset."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from evenstep.errors import UserError, nearest
from evenstep.refusals import refuse
from evenstep.samplers.weighted import Weighted
from evenstep.sources.advice import listed
from evenstep.sources.dataset import about
from evenstep.sources.decoding import SUFFIXES
from evenstep.sources.formats.manifest_columns import LABEL_HEADINGS, PATH_HEADINGS
from evenstep.sources.formats.npy import load_array
from evenstep.sources.formats.numbers import NumberReader, parse_number
from evenstep.sources.formats.tables import (
    NoHeader,
    Table,
    TableOptions,
    canonical,
    read_table,
    simplified,
)
from evenstep.sources.kinds import unwrapped
from evenstep.sources.labels import classes_of, targets_of
from evenstep.sources.parts import name_of

_COLUMNS = {"weight": ("weight", "weights"), "label": LABEL_HEADINGS, "path": ("path", "file")}


def weighted(
    dataset: Any,
    seed: int,
    weights: list[float] | str | None = None,
    class_weights: list[float] | dict[Any, float] | str | None = None,
    encoding: str | None = None,
    header: list[str] | None = None,
    delimiter: str | None = None,
) -> Weighted:
    """Builds a `Weighted` sampler. A record's weight is its own weight times its class's weight.

    Args:
        dataset: The training set.
        seed: The run's seed.
        weights: One per record, as a list or a file. None uses the dataset's `weights`, or 1.
        class_weights: One per class, as a list, a file or {name: weight}. Unnamed classes get 1.
        encoding: The files' encoding. None is UTF-8.
        header: The headings of files that have no header row.
        delimiter: What separates their cells: one character, or `tab`. None finds it in the header.
    """
    options = TableOptions(header, delimiter, encoding, "sampler")

    def loaded(given: Any, key_column: str) -> Any:
        return _read(given, key_column, options) if isinstance(given, str) else given

    result = _per_record(dataset, loaded(weights, "path"))
    if class_weights is not None:
        result = result * _per_class(dataset, loaded(class_weights, "label"))
    return Weighted(result, seed)


def _per_record(dataset: Any, given: Any) -> np.ndarray:
    whole, subset = unwrapped(dataset)
    if isinstance(given, Mapping):
        return _by_path(dataset, given)
    if given is None and (given := about(whole).weights) is None:
        return np.ones(len(dataset))
    weights = np.asarray(given, dtype=np.float64)
    if subset is not None and weights.shape == (len(whole),):
        return weights[subset]
    if weights.shape != (len(dataset),):
        raise UserError(
            f"sampler.weights has {weights.size:,} values, but dataset.train has {len(whole):,} "
            "records.\nGive one for each record or, for one for each class, sampler.class_weights."
        )
    return weights


def _by_path(dataset: Any, given: Mapping[str, float]) -> np.ndarray:
    """Matches each record to the row whose path is a suffix of the record's file path."""
    given = {os.path.normpath(path.replace("\\", "/")): weight for path, weight in given.items()}
    weights = np.empty(len(dataset))
    for record in range(len(dataset)):
        parts = canonical(name := name_of(dataset, record) or f"record {record}").split("/")
        endings = ("/".join(parts[start:]) for start in range(len(parts)))
        if (path := next((ending for ending in endings if ending in given), None)) is None:
            raise UserError(f"sampler.weights has a `path` column, but no row for {name}.")
        weights[record] = given[path]
    return weights


def _per_class(dataset: Any, given: Any) -> np.ndarray:
    if (targets := targets_of(dataset)) is None:
        raise UserError("sampler.class_weights needs labels, but dataset.train has no `targets`.")
    if (names := classes_of(dataset)) is None or targets.dtype.kind in "US":
        labels, targets = np.unique(targets, return_inverse=True)
        names = [str(label) for label in labels]
    if isinstance(given, Mapping):
        given = _in_class_order(given, names)
    weights = np.asarray(given, dtype=np.float64)
    if weights.shape != (len(names),):
        raise UserError(
            f"sampler.class_weights has {weights.size} values, but there are {len(names)} classes."
        )
    if not (np.isfinite(weights).all() and (weights >= 0).all() and weights[targets].any()):
        raise UserError("sampler.class_weights must be finite, zero or above, and not all zero.")
    return weights[targets]


def _in_class_order(given: Mapping[Any, float], names: list[str]) -> list[float]:
    """Classes that are not named weigh 1. A key is a class's name or, failing that, its number."""
    numbers = {str(n): n for n in range(len(names))} | {name: n for n, name in enumerate(names)}
    weights = [1.0] * len(names)
    for name, weight in given.items():
        if str(name) not in numbers:
            raise UserError(f"sampler.class_weights names {name}. {nearest(str(name), names)}")
        weights[numbers[str(name)]] = weight
    return weights


def _read(file: str, key_column: str, options: TableOptions) -> Any:
    """Reads a file of weights: a dict if it has the column `key_column`, otherwise a sequence."""
    path = Path(file).expanduser()
    if path.suffix.lower() == ".npy":
        return load_array(path)

    def without_header(cells: list[str]) -> list[str] | None:
        if options.header is not None:
            return options.header if len(cells) == len(options.header) else None
        if parse_number(cells[-1]) is None or len(cells) > 2:
            return None
        return [key_column, "weight"][-len(cells) :]

    try:
        table = read_table(path, _COLUMNS, ("weight",), without_header, options)
    except NoHeader as error:
        raise UserError(f"{error}\nHead the column of weights `weight`.") from error
    weight_at, key_at = table.names.index("weight"), _key_position(table, key_column)
    others = [
        heading
        for n, heading in enumerate(table.headings if key_at is None else ())
        if heading and n != weight_at and all(cells[n] for _, cells in table.rows())
    ]
    if others:
        refuse(
            "files",
            f"the weights in {path} would be taken in order, and not by {listed(others)}.\n"
            f"To match them by name, head that column `{key_column}`. If they are in the "
            "dataset's order, keep only the weights' column.",
        )
    column, reader = [], NumberReader()
    by_name: dict[str, float] = {}
    for place, cells in table.rows():
        column.append(weight := reader.weight(cells[weight_at], place))
        if key_at is None:
            continue
        if not cells[key_at]:
            raise UserError(f"{place} has no {key_column}.")
        if by_name.setdefault(canonical(cells[key_at]), weight) != weight:
            raise UserError(f"{place} gives {cells[key_at]} a second, different weight.")
    return by_name or column


def _key_position(table: Table, key_column: str) -> int | None:
    if key_column in table.names:
        return table.names.index(key_column)
    # A heading such as `image` may stand over row numbers, so its cells have to be paths.
    for n, heading in table.others().items():
        if key_column == "path" and simplified(heading) in PATH_HEADINGS:
            if all(cells[n].lower().endswith(SUFFIXES) for _, cells in table.rows()):
                return n
    return None
