"""Opens one split as a dataset of Hugging Face's `datasets`: from the Hub, or from local files."""

import glob
import hashlib
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from evenstep.cache import cache_path
from evenstep.errors import UserError, missing_extra, nearest
from evenstep.sources.advice import listed
from evenstep.sources.formats.tables import simplified
from evenstep.sources.hub_commits import hub_commit
from evenstep.sources.index import Index, Texts, cached, pack, stamps
from evenstep.sources.split_names import SPLIT_NAMES, UnreadColumns, split_of_cell
from evenstep.sources.text.local_files import KINDS, local_files
from evenstep.sources.text.text_tables import (
    TextOptions,
    csv_rows,
    document_rows,
    json_rows,
    suffix_of,
)
from evenstep.stores.url import Url

PLACE = "__place__"  # a column that names each row's file and line
WHOLE = "__row__"  # a column that holds all of a row, as JSON
# These are read here, since the libraries' readers retype texts and know no lines.
_READERS = {"csv": csv_rows, "json": json_rows, "text": document_rows}
_TEXTS = ("text_column", "prompt_column", "pair_column", "target_column")
_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T][\d:.+Z-]+)?")
_FORMAT = 1

SplitNames = dict[str, str | None]


def place_of(row: dict[str, Any], number: int | None = None) -> str:
    return row.get(PLACE) or ("a row" if number is None else f"row {number}")


@dataclass(frozen=True)
class Source:
    name: str | None
    root: str | None
    subset: str | None
    splits: SplitNames | None
    columns: dict[str, str]  # those that are read, by their config keys, such as `prompt_column.1`
    split_column: str | bool | None = None
    options: TextOptions = field(default_factory=TextOptions)
    whole_rows: bool = field(default=False, repr=False)  # for a reader that picks its own columns

    def __post_init__(self) -> None:
        if (self.name is None) == (self.root is None):
            raise UserError("set one of dataset.name, for the Hub, and dataset.root, for files.")

    def open(self, split: str, streaming: bool = False) -> tuple[Any, list[str]]:
        """The dataset, or None if there is no such split, and notes for the plan."""
        if find_spec("datasets") is None:
            raise missing_extra("this dataset", "huggingface")
        try:
            return self._open(split, streaming)
        except UserError:
            raise
        except Exception as error:
            if isinstance(error.__cause__, UserError):  # `datasets` wraps what a reader raises
                raise error.__cause__ from None
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            key = f"dataset.root={self.root}" if self.name is None else f"dataset.name={self.name}"
            raise UserError(f"{key} cannot be read: {cause}") from error

    def identity(self, split: str) -> str | None:
        """For caches: changes whenever the rows may have. None if the Hub's commit is unknown."""
        if self.name is not None:
            commit = hub_commit(self.name, "dataset")[1]
            return commit and f"{self} {split} {commit}"
        files = list(map(str, self.files("train") + self.files(split)))
        return f"{self} {split} {files} {stamps(files).tolist()}"

    def content_id(self, split: str) -> str | None:
        """Unlike `identity`, it stays the same when the files are moved."""
        if self.name is not None:
            return hub_commit(self.name, "dataset")[1]
        files = self.files(split) or self.files("train")

        def build() -> tuple[Index, list[str]]:
            hashed = hashlib.sha256()
            for path in files:
                with on_disk(path).open("rb") as file:
                    for piece in iter(partial(file.read, 2**24), b""):
                        hashed.update(piece)
            return {"hash": pack([hashed.hexdigest()[:16]])}, list(map(str, files))

        return Texts(cached("hash", str(files), build)["hash"])[0]

    def files(self, split: str) -> list[Path]:
        return local_files(str(self.root), split, self.splits)

    def label(self, split: str) -> str:
        """Where the split is read from, for messages."""
        files = [] if self.root is None else self.files(split) or self.files("train")
        return listed(path.name for path in files) or str(self.name)

    def text_files(self, split: str) -> list[Path] | None:
        """The split's files if each is one document, which can then be read in blocks."""
        if self.root is None or self.columns != {"text_column": "text"} or self.split_column:
            return None
        files = self.files(split)
        if {KINDS.get(suffix_of(path)) for path in files + self.files("train")} != {"text"}:
            return None
        return list(map(on_disk, files))

    def _open(self, split: str, streaming: bool) -> tuple[Any, list[str]]:
        """A split has its own files, and those rows of the training files that name it."""
        import datasets

        rows, notes = self._named(split, streaming)
        if split != "train" and self.name is not None and streaming:  # it may take days to search
            return rows, notes
        training = rows if split == "train" else self._named("train", streaming)[0]
        column = None if training is None else self._split_heading(_columns_of(training))
        if column is None or (dealt := _rows_of_split(training, column, split)) is None:
            if column is not None and split == "train":
                raise UserError(f"no row has train in the column `{column}`.")
            return rows, notes
        notes.append(f"dataset.{split} follows the column `{column}`.")
        if split == "train" or rows is None:
            return dealt, notes
        shared = [each for each in _columns_of(rows) if each in _columns_of(dealt)]
        both = [each.select_columns(shared) for each in (rows, dealt)]
        return datasets.concatenate_datasets(both), notes

    def _named(self, split: str, streaming: bool) -> tuple[Any, list[str]]:
        """The Hub's split, or the files, of that name."""
        rows, notes = (self._from_hub if self.root is None else self._from_files)(split, streaming)
        if rows is not None and not self._has_columns(
            split, _columns_of(rows), f"the {split} split"
        ):
            return None, []
        return rows, notes

    def _has_columns(self, split: str, known: list[str], where: object) -> bool:
        """False for a test set without labels, as competitions give."""
        for key, column in self.columns.items():
            if column in known or (key == "group_column" and split != "train"):
                continue
            if key == "label_column" and split == "test":
                return False
            advice = nearest(column, known) if len(known) != 1 else f"It has {known[0][:60]!r}."
            if isinstance(where, Path) and KINDS[suffix_of(where)] == "csv":
                advice += (
                    "\nIf another character separates its cells, set it, as in "
                    "\"dataset.delimiter=';'\". If it has no header, name its columns, as in "
                    "'dataset.header=[label,text]'"
                )
            key = key.partition(".")[0]
            raise UserError(f"dataset.{key}={column}, but {where} has no such column.\n{advice}")
        return True

    def _split_heading(self, headings: list[str]) -> str | None:
        if self.split_column is False:
            return None
        wanted = self.split_column if isinstance(self.split_column, str) else "split"
        others = [each for each in headings if each not in self.columns.values()]
        if (found := _heading(wanted, others)) is None and wanted is self.split_column:
            raise UserError(
                f"dataset.split_column={wanted}, but there is no such column.\n"
                + nearest(wanted, others)
            )
        return found

    def _from_hub(self, split: str, streaming: bool) -> tuple[Any, list[str]]:
        import datasets

        name, revision = hub_commit(str(self.name), "dataset")
        chosen = (self.splits or {}).get(split)
        if self.splits is None:
            known = _split_names(name, self.subset, revision)
            chosen = next((each for each in SPLIT_NAMES[split] if each in known), None)
            if chosen is None and split == "val" and (alike := [k for k in known if "val" in k]):
                raise UserError(
                    f"{name} has no split named validation, but has {listed(alike)}.\nName the "
                    f"splits, as in 'dataset.splits={{train:train,val:{alike[0]}}}'"
                )
        if chosen is None:
            return None, []
        found = datasets.load_dataset(
            name, self.subset, split=chosen, streaming=streaming, revision=revision
        )
        return found, [f"dataset.{split} is the split {chosen} of {self.name}."]

    def _from_files(self, split: str, streaming: bool) -> tuple[Any, list[str]]:
        import datasets

        if not (files := self.files(split)):
            return None, []
        names = listed(path.name for path in files)
        notes, files = [f"dataset.{split} is read from {names}."], list(map(on_disk, files))
        kind, *others = {KINDS.get(suffix_of(path)) for path in files}
        if others or kind is None:
            raise UserError(f"{names} must be of one kind, out of {', '.join(KINDS)}.")
        # `datasets` knows a file by its path and mtime alone, so each version gets its own cache.
        version = f"{self} {files} {stamps(map(str, files)).tolist()}" + WHOLE * self.whole_rows
        cache = str(cache_path(f"table-v{_FORMAT}", version))
        if kind in _READERS and not (streaming and self._can_stream(kind, files[0])):
            if (headings := self._headings(split, kind, files[0])) is None:
                return None, []
            added = [PLACE, WHOLE] if self.whole_rows else [PLACE]
            columns = dict.fromkeys([*headings, *added], datasets.Value("string"))
            rows = datasets.Dataset.from_generator(
                partial(self._rows, kind, files, list(headings)), datasets.Features(columns), cache
            )
            return rows.to_iterable_dataset() if streaming else rows, notes
        options: dict[str, Any] = {}
        if kind == "text":
            options = {"sample_by": "document", "encoding": self.options.encoding or "utf-8-sig"}
        elif kind == "json":
            options = {"encoding": self.options.encoding or "utf-8"}
        paths = [glob.escape(str(path)) for path in files]
        rows = datasets.load_dataset(
            kind, data_files=paths, split="train", streaming=streaming, cache_dir=cache, **options
        )
        if split == "train" and not streaming:
            self._check_unread_columns(rows, files[0])
        return rows, notes

    def _can_stream(self, kind: str, path: Path) -> bool:
        """Whether the library's reader leaves the cells as they are. It retypes dates in JSON."""
        if self.whole_rows:
            return False
        if kind != "json":
            return kind == "text"
        first = itertools.islice(json_rows(path, self.options), 100)
        cells = (row.get(column) for _, row in first for column in self.columns.values())
        return not any(_DATE.fullmatch(str(cell)) for cell in cells)

    def _headings(self, split: str, kind: str, path: Path) -> list[str] | None:
        """The columns to keep, as the config spells them. None if the split has no labels."""
        first = itertools.islice(_READERS[kind](path, self.options), 100)
        if not (own := list(dict.fromkeys(key for _, row in first for key in row))):
            raise UserError(f"{path} has no rows.")
        known = [_heading(each, list(self.columns.values())) or each for each in own]
        if not self._has_columns(split, known, path):
            return None
        wanted = [each for each in self.columns.values() if each in known]
        return [*wanted, *filter(None, [self._split_heading(known) if split == "train" else None])]

    def _rows(self, kind: str, files: list[Path], columns: list[str]) -> Iterator[dict[str, Any]]:
        texts = {column: key for key, column in self.columns.items() if key.startswith(_TEXTS)}
        watches = self.split_column is None and self._split_heading(columns) is None
        for path in files:
            headings: dict[str, str] = {}  # as this file spells them
            unread, has_rows = None, False
            for place, row in _READERS[kind](path, self.options):
                if len(headings) < len(columns):
                    headings |= {c: own for c in columns if (own := _heading(c, list(row)))}
                if not has_rows and watches:
                    unread = UnreadColumns(row.keys() - headings.values())
                if unread is not None:
                    unread.add(row)
                has_rows = True
                cells = {
                    c: _cell(row.get(headings.get(c, c)), texts.get(c), place) for c in columns
                }
                yield cells | {PLACE: place} | ({WHOLE: json.dumps(row)} if self.whole_rows else {})
            if unread is not None:
                unread.check(path)
            if has_rows and (missing := [each for each in columns if each not in headings]):
                raise UserError(f"{path} has no column `{missing[0]}`, as {files[0].name} does.")

    def _check_unread_columns(self, rows: Any, path: Path) -> None:
        if self.split_column is not None or self._split_heading(rows.column_names):
            return
        texts = [k for k, v in rows.features.items() if getattr(v, "dtype", "").endswith("string")]
        unread = UnreadColumns(others := [k for k in texts if k not in self.columns.values()])
        if others and len(rows):
            for row in rows.select_columns(others).select(
                range(0, len(rows), len(rows) // 512 + 1)
            ):
                unread.add(row)
        unread.check(path)


@lru_cache
def _split_names(name: str, subset: str | None, revision: str | None) -> list[str]:
    """Asked once, since the Hub limits its calls, and every rank opens every split."""
    import datasets

    return datasets.get_dataset_split_names(name, subset, revision=revision)


def _heading(wanted: str, headings: list[str]) -> str | None:
    alike = (each for each in headings if simplified(each) == simplified(wanted))
    return wanted if wanted in headings else next(alike, None)


def _cell(value: Any, text_key: str | None, place: str) -> str | None:
    """A text as it is. A label, a path or a group is stripped, and may be a number."""
    if isinstance(value, dict) and text_key is None and "path" in value:
        value = value["path"]
    if value is None or value != value:  # pandas writes a missing value as NaN
        return None
    if isinstance(value, list | dict) or (text_key and not isinstance(value, str)):
        key = f"dataset.{text_key}" if text_key else "a column that is read"
        raise UserError(f"{place} has {str(value)[:40]} in {key}, which is not text.")
    return value if text_key else str(value).strip()


def _columns_of(rows: Any) -> list[str]:
    return rows.column_names or list(next(iter(rows)))


def _rows_of_split(rows: Any, column: str, split: str) -> Any:
    """None if there are none."""
    if not hasattr(rows, "select"):
        own = rows.filter(partial(_is_of_split, column, split))
        return None if next(iter(own), None) is None else own
    names = getattr(rows.features[column], "names", None)
    cells, firsts, codes = np.unique(
        np.array(rows[column][:]).astype(str), return_index=True, return_inverse=True
    )
    is_mine = [
        split_of_cell(names[int(cell)] if names else cell, place_of(rows[first], first)) == split
        for cell, first in zip(cells.tolist(), firsts.tolist(), strict=True)
    ]
    records = np.flatnonzero(np.array(is_mine)[codes])
    return rows.select(records) if len(records) else None


def _is_of_split(column: str, split: str, row: dict[str, Any]) -> bool:
    return split_of_cell(row[column], place_of(row)) == split


def on_disk(path: Path) -> Path:
    """A file in a store is downloaded once."""
    if not isinstance(path, Url):
        return path
    copy = cache_path("download-v1", f"{path} {path.stamp()}") / path.name
    if not copy.exists():
        path.download(copy)
    return copy
