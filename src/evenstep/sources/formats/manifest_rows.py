"""Reads the rows of a manifest's tables into an index."""

import os
from array import array
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from evenstep.errors import UserError
from evenstep.sources.formats.label_cells import flag_in, items_in
from evenstep.sources.formats.layout import HELD_OUT, setting, split_of_word
from evenstep.sources.formats.manifest_columns import ColumnKeys
from evenstep.sources.formats.manifest_files import ImageFinder, Source
from evenstep.sources.formats.numbers import NumberReader
from evenstep.sources.formats.tables import NoHeader, Table, canonical
from evenstep.sources.image_files import SPLIT_NAMES, split_named
from evenstep.sources.index import Index, pack

SPLITS = list(SPLIT_NAMES)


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
            table = self._open(source)
            rows.add(table, source)
            notes += table.notes
            headings.append(table.heading(self.columns.label_names[0]))
        if completed := rows.finder.completed:
            notes.append(f"{completed:,} path(s) lack an extension, and take the one on disk.")
        index: Index = {
            "names": np.frombuffer(rows.names, np.uint8),
            "labels": np.array(rows.labels, np.int64),
            "label_names": pack(rows.codes),
            "numbers": np.array(rows.numbers, np.float32).reshape(-1, rows.width or 1),
            "splits": np.array(rows.splits, np.int8),
            "weights": np.array(rows.weights),
            "first_rows": np.array(rows.first_rows, np.int64),
            "label_heading": pack(headings[:1]),
            "notes": pack(notes),
            "stray": pack(rows.stray.get(split, "") for split in SPLITS),
        }
        return index, [*(str(source.path) for source in self.sources), *rows.finder.watched]

    def _open(self, source: Source) -> Table:
        try:
            return self.columns.open(source.path)
        except NoHeader as error:
            if source.split == "train":
                raise
            rest = {s.split: str(s.path) for s in self.sources if s.split != source.split}
            advice = f"If it has no labels, leave it out: {setting('dataset.splits', rest)}."
            raise UserError(f"{error}\n{advice}") from error


class _Rows:
    def __init__(self, reading: Reading) -> None:
        self.reading, self.finder = reading, ImageFinder(reading.folder, reading.extension)
        self.names, self.labels, self.splits = bytearray(), array("q"), array("b")
        self.numbers, self.weights, self.first_rows = array("f"), array("d"), array("q")
        self.codes: dict[str, int] = {}
        self.stray: dict[str, str] = {}  # each split's first row, such as a total, with no image
        self.seen: dict[str, int] = {}  # the first row that lists each image
        self.width, self.reader = 0, NumberReader()

    def add(self, table: Table, source: Source) -> None:
        keys, self.reader = self.reading.columns, NumberReader()
        at = {name: n for n, name in enumerate(table.names) if name}
        labels_at = [at[name] for name in keys.label_names]
        # Columns that are not read, for as long as they hold nothing but the names of splits.
        unread = table.others() if "split" not in at and keys.split is None else {}
        suspects: dict[int, set[str | None]] = {n: set() for n in unread}
        for place, cells in table.rows():
            split = _split(cells[at["split"]], place) if "split" in at else source.split
            self._add_path(cells[at["path"]], place, split, source)
            self._add_label([cells[n] for n in labels_at], place, cells[at["path"]])
            self.splits.append(SPLITS.index(split))
            weighs = "weight" in at and split == "train"
            self.weights.append(
                self.reader.weight(cells[at["weight"]], place) if weighs else np.nan
            )
            for n in [n for n in suspects if cells[n]]:
                suspects[n].add(split_of_word(cells[n]))
                if None in suspects[n]:
                    del suspects[n]
        for n in (n for n, found in suspects.items() if len(found) > 1):
            raise UserError(
                f"the column `{unread[n]}` of {table.path} seems to give each row's split.\n"
                f"To follow it, set {setting('dataset.split_column', unread[n])}. "
                "To ignore it, set dataset.split_column=false."
            )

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
        self.first_rows.append(self.seen.setdefault(name, len(self.first_rows)))

    def _add_label(self, cells: list[str], place: str, path: str) -> None:
        reading, cell = self.reading, cells[0]
        is_multi_label = reading.label_type == "multi_label"
        if (not cell and not is_multi_label) or "\n" in cell or "\0" in cell:
            advice = "Give it one, or remove the row."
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


def _split(cell: str, place: str) -> str:
    if (split := split_named(cell) or split_of_word(cell)) is None:
        raise UserError(
            f"{place}: the split {cell!r} is not train, val or test. Write one of them."
        )
    return "val" if split == HELD_OUT else split
