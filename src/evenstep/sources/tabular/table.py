"""`dataset=table`: finds each split's rows, their labels, and the columns to learn from."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from evenstep.errors import UserError
from evenstep.sources.advice import listed
from evenstep.sources.decoding import is_clutter
from evenstep.sources.digest import digest
from evenstep.sources.formats.label_cells import doubts_about_classes, in_natural_order
from evenstep.sources.formats.tables import TableOptions
from evenstep.sources.record_keys import group_of_cell, keys_of
from evenstep.sources.roots import existing_root, glob_in
from evenstep.sources.split_names import (
    SPLITS,
    SplitSources,
    UnreadColumns,
    checked_splits,
    refuse_left_out,
    refuse_overlap,
    split_of_cell,
    splits_of,
)
from evenstep.sources.tabular import encoding as encodings
from evenstep.sources.tabular.cells import SUFFIXES, Cells, NoColumn, category, read_cells
from evenstep.sources.tabular.encoding import MISSING, Encoding, read_numbers
from evenstep.sources.tabular.rows import Rows, TableRows

Names = list[str | int] | None
_NAMED_AS_ID = re.compile(
    r"(?i:(.*[\W_])?(id|index)|unnamed: \d+|__index_level_\d+__)|.*[a-z]I[Dd]"
)
_ASKS_FOR_LABELS = "dataset.label_column names"


def table(
    root: str | None,
    split: Literal["train", "val", "test"],
    label_column: str | int = "label",
    label_type: Literal["class", "number"] | None = None,
    numeric: Names = None,
    categorical: Names = None,
    ignore: Names = None,
    missing: list[str | int | float] | None = None,
    splits: SplitSources | None = None,
    split_column: str | bool | None = None,
    group_column: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
) -> TableRows | None:
    """Rows of numeric and categorical columns, from CSV, TSV or Parquet. None if there is no split.

    Numbers are standardized, and categories one-hot, by the training rows alone.

    Args:
        root: A file, or a folder with files such as `train.csv` and `test.csv`.
        split: The split to read.
        label_column: The heading of what is to be predicted.
        label_type: None takes the labels as classes, unless they look like amounts.
        numeric: Columns to take as numbers, whatever they look like.
        categorical: Columns to take as categories, with all their values.
        ignore: Columns to leave out. Ids are left out anyway.
        missing: More spellings of a missing value, such as -999.
        splits: Each split's files, as in `{train: a.csv, val: b.csv}`.
        split_column: The column that names each row's split. False says that none does.
        group_column: Rows with one value of it stay on one side of a holdout.
        delimiter: One character, or `tab`. None finds it.
        encoding: Of a CSV file. None is UTF-8.
    """
    files = _files(existing_root(root, "table"), splits)
    if split not in files and not isinstance(split_column, str):
        return None
    options = TableOptions(delimiter=delimiter, encoding=encoding)
    label_column, gaps = str(label_column), [*MISSING, *map(str, missing or ())]
    whole = read_cells(files["train"], label_column, _ASKS_FOR_LABELS, options)
    train = cells = _of_split(whole, "train", split_column)
    if split in files and split != "train":
        try:
            cells = read_cells(files[split], label_column, _ASKS_FOR_LABELS, options)
        except NoColumn:
            if split == "val":
                raise
            return None  # a competition's test set, which is for `evenstep predict`
    elif split != "train":
        cells = _of_split(whole, split, split_column)
    labels = cells.columns[cells.heading(label_column, _ASKS_FOR_LABELS)]
    if not labels or (split == "test" and set(labels) <= set(gaps)):
        return None

    stated = {"numeric": numeric, "categorical": categorical, "ignore": ignore}
    stated |= {
        "label_column": [label_column],
        "group_column": [group_column] if group_column else None,
    }
    stated["split_column"] = [split_column] if isinstance(split_column, str) else None
    asked: dict[str, Any] = {
        key: [train.heading(str(name), f"dataset.{key} names") for name in names or ()]
        for key, names in stated.items()
    }
    asked |= {"missing": gaps[len(MISSING) :], "label_type": label_type}
    features, ids = _features(whole, asked)
    target = _Target.of(train, asked["label_column"][0], label_type, gaps)
    fit = partial(_fit, train, features, ids, target, asked)
    rows = TableRows(cells, target.read(cells), target.classes, fit, asked)
    # Whatever the config leaves out, so that runs with and without a column share their holdout.
    inputs = _features(
        whole, asked | {"ignore": [], "numeric": [], "categorical": [], "group_column": []}
    )[0]
    _identify(rows, inputs, group_column if split == "train" else None)
    rows.plan_notes = [*cells.notes, *(target.notes if split == "train" else ())]
    if ids and split == "train":
        rows.plan_notes.append(f"Left out as ids: {listed(ids)}. dataset.numeric keeps a column.")
    return rows


def unlabelled_table(path: Path, encoding: Encoding, options: TableOptions) -> TableRows:
    """For `evenstep predict`. Its targets are zeros."""
    cells = read_cells([path], encoding["columns"][0]["name"], "the model takes", options)
    targets = np.zeros(len(cells.places), np.float32 if encoding["predicts_number"] else np.int64)
    rows = TableRows(cells, targets, None, lambda _: encoding)
    rows.use(encoding)
    return rows


def _files(root: Path, splits: SplitSources | None) -> dict[str, list[Path]]:
    if splits is not None:
        folder, found = root if root.is_dir() else root.parent, {}
        for split, patterns in checked_splits(splits).items():
            found[split] = [folder / name for each in patterns for name in glob_in(folder, each)]
            if not found[split]:
                raise UserError(f"dataset.splits names {listed(patterns)}, which {folder} lacks.")
        refuse_overlap(found)
        return found
    if root.is_file():
        return {"train": [root]}
    paths = [path for path in sorted(root.iterdir()) if path.suffix.lower() in SUFFIXES]
    paths = [p for p in paths if not is_clutter(p.name) and "submission" not in p.name.lower()]
    named = splits_of([path.stem for path in paths], by_words=True) if paths[1:] else ["train"]
    if not paths or "train" not in named:
        raise UserError(
            f"{root} has no table that is named as the training set, such as train.csv or "
            "train.parquet.\nName the file itself as dataset.root, or set dataset.splits."
        )
    pairs = list(zip(paths, named, strict=True))
    refuse_left_out(
        (p.name for p, split in pairs if split not in SPLITS),
        {"train": paths[named.index("train")].name},
    )
    found = {
        split: [path for path, own in pairs if own == split] for split in SPLITS if split in named
    }
    if len({path.stem for path in found["train"]}) < len(found["train"]):
        raise UserError(
            f"{root} holds {listed(path.name for path in found['train'])}, which may be the same "
            f"rows twice.\nName one, as in 'dataset.splits={{train:{found['train'][0].name}}}'."
        )
    return found


def _of_split(cells: Cells, split: str, split_column: str | bool | None) -> Cells:
    """The rows of the training files that belong to the split."""
    if isinstance(split_column, str):
        column = cells.columns[cells.heading(split_column, "dataset.split_column names")]
        splits = map(split_of_cell, column, cells.places)
        return cells.rows([row for row, own in enumerate(splits) if own == split])
    if split_column is None:
        for heading, column in cells.columns.items():
            unread = UnreadColumns([heading])
            for cell in set(column):
                unread.add({heading: cell})
            unread.check(cells.name)
    return cells


def _features(cells: Cells, asked: dict[str, Any]) -> tuple[list[str], list[str]]:
    """The columns to learn from, and those that only name their rows."""
    others = [
        *asked["ignore"],
        *asked["label_column"],
        *asked["group_column"],
        *asked["split_column"],
    ]
    headings = [heading for heading in cells.columns if heading not in others]
    stated = (*asked["numeric"], *asked["categorical"])
    ids = [name for name in headings if name not in stated and _is_id(name, cells.columns[name])]
    return [heading for heading in headings if heading not in ids], ids


def _is_id(heading: str, column: list[str]) -> bool:
    """In a file that is sorted by its labels, an id would give them away."""
    if _NAMED_AS_ID.fullmatch(heading):
        return len(set(column)) == len(column)
    return any(all(cell == str(n) for n, cell in enumerate(column, first)) for first in (0, 1))


@dataclass(frozen=True)
class _Target:
    heading: str
    classes: list[str] | None  # None for a number
    missing: list[str]
    notes: list[str]

    @classmethod
    def of(cls, train: Cells, heading: str, kind: str | None, missing: list[str]) -> "_Target":
        if kind == "number":
            return cls(heading, None, missing, [])
        labels = set(train.columns[heading]) - set(missing)
        classes = in_natural_order(list(set(map(category, labels))))
        where = f"the column `{heading}` of {train.name}"
        notes = (
            [] if kind or not classes else doubts_about_classes(classes, len(train.places), where)
        )
        counts = Counter(map(category, train.columns[heading]))
        if lone := [name for name in classes if counts[name] == 1]:
            notes.append(f"These classes have only one row, and may be mistakes: {listed(lone)}.")
        return cls(heading, classes, missing, notes)

    def read(self, cells: Cells) -> np.ndarray:
        heading = cells.heading(self.heading, _ASKS_FOR_LABELS)
        labels = cells.columns[heading]
        numbers = {name: number for number, name in enumerate(self.classes or ())}
        for label in dict.fromkeys(labels):
            if label in self.missing:
                place = cells.places[labels.index(label)]
                count = sum(map(self.missing.__contains__, labels))
                raise UserError(
                    f"{place} has no `{heading}`, like {count:,} row(s) in all.\nGive them one, or "
                    "move them to a file of their own, for `evenstep predict`."
                )
            if self.classes is not None and category(label) not in numbers:
                raise UserError(
                    f"{cells.places[labels.index(label)]} has the class {label!r}, and no training "
                    f"row has.\nThe classes are {listed(self.classes, 8)}."
                )
        if self.classes is None:
            return next(read_numbers(cells, [heading], ())).astype(np.float32)
        return np.array([numbers[category(label)] for label in labels], np.int64)


def _fit(
    train: Cells,
    features: list[str],
    ids: list[str],
    target: _Target,
    asked: dict[str, Any],
    rows: Rows,
) -> Encoding:
    cells, scale = train if rows is None else train.rows(rows), [0.0, 1.0]
    if target.classes is None:
        values = target.read(cells).astype(float)
        scale = [float(values.mean()), float(values.std()) or 1.0]
    more = {"ids": ids, "predicts_number": target.classes is None, "target_scale": scale}
    return encodings.fit(cells, features, asked) | more


def _identify(rows: TableRows, features: list[str], group_column: str | None) -> None:
    """By its cells, and not by its inputs, which change with the other rows."""
    cells = rows.cells
    columns = [cells.columns[name] for name in sorted(features) if name in cells.columns]
    if columns:
        rows.content_keys = keys_of(map("\0".join, zip(*map(_as_values, columns), strict=True)))
    rows.content_id = digest(rows.targets)
    if group_column is not None:
        group = cells.columns[cells.heading(group_column, "dataset.group_column names")]
        rows.groups = np.fromiter(map(group_of_cell, group, cells.places), np.uint64)


def _as_values(column: list[str]) -> list[str]:
    """So that the same table has the same holdout, whichever program saved it."""
    values = {
        cell: "" if cell in MISSING else category(cell.replace(",", ".")) for cell in set(column)
    }
    return [values[cell] for cell in column]
