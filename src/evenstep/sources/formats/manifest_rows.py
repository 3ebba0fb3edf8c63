"""Reads the rows of a manifest's tables into an index."""

import os
from array import array
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from evenstep.errors import UserError
from evenstep.sources.advice import setting
from evenstep.sources.formats.label_cells import flag_in, items_in
from evenstep.sources.formats.manifest_columns import ColumnKeys
from evenstep.sources.formats.manifest_files import ImageFinder, Source
from evenstep.sources.formats.numbers import NumberReader
from evenstep.sources.formats.tables import NoHeader, Table, canonical
from evenstep.sources.index import Index, pack
from evenstep.sources.record_keys import group_of_cell
from evenstep.sources.split_names import (
    SPLITS,
    UnreadColumns,
    split_of_cell,
)


@dataclass(frozen=True)
class Reading:
    """All that decides an index, and so its identity in the cache."""

    folder: Path
    sources: list[Source]
    columns: ColumnKeys
    label_type: str | None
    image_dirs: dict[str, str]
    extension: str | None

    @property
    def has_numbers(self) -> bool:
        """Whether the label cells hold numbers, and not names."""
        return self.label_type == "number" or len(self.columns.labels) > 1

    def index(self) -> tuple[Index, list[str]]:
        """The index, and the paths that it depends on."""
        rows, notes, headings = _Rows(self), [], []
        for source in self.sources:
            if (table := self._open(source)) is None:
                notes.append(f"{source.path.name} has no labels, so there is no test split.")
                continue
            rows.add(table, source)
            notes += table.notes
            headings.append(table.heading(self.columns.label_names[0]))
        if rows.unlabelled and SPLITS.index("test") in rows.splits:
            raise UserError(f"{rows.unlabelled} has no label, as other test rows do. Give it one.")
        if rows.unlabelled:
            notes.append("The test rows have no labels, so there is no test split.")
        if completed := rows.finder.completed:
            notes.append(f"{completed:,} path(s) lack an extension, and take the one on disk.")
        index: Index = {
            "names": np.frombuffer(rows.names, np.uint8),
            "labels": np.array(rows.labels, np.int64),
            "label_names": pack(rows.codes),
            "numbers": np.array(rows.numbers, np.float32).reshape(-1, rows.width or 1),
            "splits": np.array(rows.splits, np.int8),
            "weights": np.array(rows.weights),
            "groups": np.array(rows.groups, np.uint64),
            "first_rows": np.array(rows.first_rows, np.int64),
            "label_heading": pack(headings[:1]),
            "notes": pack(notes),
            "stray": pack(rows.stray.get(split, "") for split in SPLITS),
        }
        return index, [*(str(source.path) for source in self.sources), *rows.finder.watched]

    def _open(self, source: Source) -> Table | None:
        """None for a test set without labels, as competitions give."""
        try:
            return self.columns.open(source.path)
        except NoHeader as error:
            if source.split == "train":
                raise
            if source.split == "test" and self.columns.lacks_only_labels(error.cells):
                return None
            rest = {s.split: str(s.path) for s in self.sources if s.split != source.split}
            advice = f"If it has no labels, leave it out: {setting('dataset.splits', rest)}."
            raise UserError(f"{error}\n{advice}") from error


class _Rows:
    def __init__(self, reading: Reading) -> None:
        self.reading, self.finder = reading, ImageFinder(reading.folder, reading.extension)
        self.names, self.labels, self.splits = bytearray(), array("q"), array("b")
        self.numbers, self.weights, self.first_rows = array("f"), array("d"), array("q")
        self.groups = array("Q")
        self.unlabelled: str | None = None  # the first row of the test split that has no label
        self.codes: dict[str, int] = {}
        self.stray: dict[str, str] = {}  # each split's first row, such as a total, with no image
        self.seen: dict[str, int] = {}  # the first row that lists each image
        self.width, self.reader = 0, NumberReader()

    def add(self, table: Table, source: Source) -> None:
        keys, self.reader = self.reading.columns, NumberReader()
        at = {name: n for n, name in enumerate(table.names) if name}
        labels_at = [at[name] for name in keys.label_names]
        others = table.others() if "split" not in at and keys.split is None else {}
        unread = UnreadColumns(others.values())
        for place, cells in table.rows():
            split = split_of_cell(cells[at["split"]], place) if "split" in at else source.split
            if split == "test" and self._is_unlabelled([cells[n] for n in labels_at]):
                self.unlabelled = self.unlabelled or place
                continue
            self._add_path(cells[at["path"]], place, split, source)
            self._add_label([cells[n] for n in labels_at], place, cells[at["path"]])
            self.splits.append(SPLITS.index(split))
            weighs = "weight" in at and split == "train"
            self.weights.append(
                self.reader.weight(cells[at["weight"]], place) if weighs else np.nan
            )
            if "group" in at:
                self.groups.append(group_of_cell(cells[at["group"]], place))
            unread.add({heading: cells[n] for n, heading in others.items()})
        unread.check(table.path)

    def _is_unlabelled(self, cells: list[str]) -> bool:
        may_be_empty = self.reading.label_type == "multi_label" and not self.reading.has_numbers
        return not any(cells) and not may_be_empty

    def _add_path(self, cell: str, place: str, split: str, source: Source) -> None:
        if not cell or "\n" in cell or "\0" in cell:
            raise UserError(f"{place} has no path, or a quote that is left open.")
        name = cell.replace("\\", "/")
        if start := self.reading.image_dirs.get(split, source.image_dir):
            name = os.path.join(start, name)  # noqa: PTH118 (faster)
        if (found := self.finder.on_disk(name, place)) is None:
            self.stray.setdefault(split, f"{place}: {cell!r} is the name of no image.")
        name = found or name
        self.names += os.fsencode(name) + b"\0"
        self.first_rows.append(self.seen.setdefault(os.path.normpath(name), len(self.first_rows)))

    def _add_label(self, cells: list[str], place: str, path: str) -> None:
        reading, cell = self.reading, cells[0]
        is_multi_label = reading.label_type == "multi_label"
        if (not cell and not is_multi_label) or "\n" in cell or "\0" in cell:
            advice = (
                "Give it one. If a row may have any number of labels, and this one has none, set "
                "dataset.label_type=multi_label task=multi_label."
            )
            advice = "Give it one." if reading.has_numbers else advice
            if not cell and " " in path:
                advice = "If a space separates path and label, remove the header line."
            raise UserError(f"{place} has no label, or a quote that is left open.\n{advice}")
        if not reading.has_numbers:
            self.labels.append(self.codes.setdefault(canonical(cell), len(self.codes)))
            return
        if is_multi_label:
            numbers = [flag_in(cell, place) for cell in cells]
        else:
            numbers = [self.reader.number(each, place) for cell in cells for each in items_in(cell)]
        self.width = self.width or len(numbers)
        if len(numbers) != self.width:
            raise UserError(
                f"{place} has {len(numbers)} numbers as its label. "
                f"Give it {self.width}, like the rows above."
            )
        self.numbers.extend(numbers)
