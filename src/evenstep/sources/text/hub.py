"""Opens one split with Hugging Face's `datasets`: from the Hub, or from local files."""

import glob
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from evenstep.errors import UserError, missing_extra, nearest
from evenstep.sources.decoding import is_clutter
from evenstep.sources.formats.layout import HELD_OUT, glob_in, listed, split_in
from evenstep.sources.formats.tables import read_table, simplified
from evenstep.sources.image_files import SPLIT_NAMES, existing_root
from evenstep.sources.index import cache_path
from evenstep.stores.url import Url

_BUILDERS = {".parquet": "parquet", ".jsonl": "json", ".json": "json", ".ndjson": "json"}
_BUILDERS |= {".csv": "csv", ".tsv": "csv", ".txt": "text", ".arrow": "arrow"}

SplitNames = dict[str, str | None]


@dataclass(frozen=True)
class Source:
    name: str | None
    root: str | None
    subset: str | None
    splits: SplitNames | None
    columns: dict[str, str]  # those that are read, by their config keys

    def open(self, split: str, streaming: bool = False) -> tuple[Any, list[str]]:
        """The dataset, or None if there is no such split, and notes for the plan."""
        if (self.name is None) == (self.root is None):
            raise UserError("set one of dataset.name, for the Hub, and dataset.root, for files.")
        if find_spec("datasets") is None:
            raise missing_extra("this dataset", "huggingface")
        try:
            found, notes = (self._from_hub if self.root is None else self._from_files)(
                split, streaming
            )
            known = [] if found is None else found.column_names or list(next(iter(found)))
        except UserError:
            raise
        except Exception as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            key = f"dataset.root={self.root}" if self.name is None else f"dataset.name={self.name}"
            raise UserError(f"{key} cannot be read: {cause}") from error
        for key, column in self.columns.items() if found is not None else ():
            if column not in known:
                raise UserError(
                    f"dataset.{key}={column}, but the {split} split has no such column.\n"
                    + nearest(column, known)
                )
        return found, notes

    def _from_hub(self, split: str, streaming: bool) -> tuple[Any, list[str]]:
        import datasets

        chosen = (self.splits or {}).get(split)
        if self.splits is None:
            known = datasets.get_dataset_split_names(self.name, self.subset)
            chosen = next((each for each in SPLIT_NAMES[split] if each in known), None)
        if chosen is None:
            return None, []
        found = datasets.load_dataset(self.name, self.subset, split=chosen, streaming=streaming)
        return found, [f"dataset.{split} is the split {chosen} of {self.name}."]

    def _from_files(self, split: str, streaming: bool) -> tuple[Any, list[str]]:
        import datasets

        if not (files := local_files(str(self.root), split, self.splits)):
            return None, []
        names = listed(path.name for path in files)
        notes, files = [f"dataset.{split} is read from {names}."], list(map(_on_disk, files))
        kind, *others = {_BUILDERS.get(_suffix(path)) for path in files}
        if others or kind is None:
            raise UserError(f"{names} must be of one kind, out of {', '.join(_BUILDERS)}.")
        if kind == "csv":
            found = datasets.Dataset.from_dict(self._cells(files, notes))
            return found.to_iterable_dataset() if streaming else found, notes
        options = {"sample_by": "document", "encoding": "utf-8-sig"} if kind == "text" else {}
        paths = [glob.escape(str(path)) for path in files]
        return datasets.load_dataset(
            kind, data_files=paths, split="train", streaming=streaming, **options
        ), notes

    def _cells(self, files: list[Path], notes: list[str]) -> dict[str, list[str]]:
        """With the manifests' reader, since pandas takes 007 for 7."""
        wanted = {column: [simplified(column)] for column in self.columns.values()}
        cells: dict[str, list[str]] = {column: [] for column in wanted}
        for path in files:
            table = read_table(path, wanted, list(wanted), lambda _: None, None, None)
            notes += table.notes
            for _, row in table.rows():
                for column, own in cells.items():
                    own.append(row[table.names.index(column)])
        return cells


def local_files(root: str, split: str, splits: SplitNames | None) -> list[Path]:
    """A file is of the split that its name or folder says. Any other is for training."""
    top = existing_root(root, "tokens")
    if top.is_file():
        return [top] if split == "train" else []
    if splits is not None:
        if (pattern := splits.get(split)) is None:
            return []
        if not (names := glob_in(top, pattern, recursive=True)):
            raise UserError(f"dataset.splits.{split}={pattern} matches no file in {top}.")
        return [top / each for each in names]
    found: dict[str | None, list[Path]] = {}
    for path in sorted(top.glob("**/*")):
        parts = path.relative_to(top).parts
        if _suffix(path) in _BUILDERS and path.is_file() and not any(map(is_clutter, parts)):
            found.setdefault(next(filter(None, map(split_in, parts)), None), []).append(path)
    if unclear := found.get(HELD_OUT) or ("train" in found and found.get(None)):
        raise UserError(
            f"{unclear[0]} may or may not be for training.\nName each split's files: "
            "'dataset.splits={train:train*.jsonl,val:val.jsonl}'"
        )
    if split == "train" and not {"train", None} & found.keys():
        raise UserError(f"dataset.root={top} holds no training files of {', '.join(_BUILDERS)}.")
    return found.get(split) or (found.get(None, []) if split == "train" else [])


def _on_disk(path: Path) -> Path:
    """A file in a store is downloaded once."""
    if not isinstance(path, Url):
        return path
    copy = cache_path("download-v1", f"{path} {path.stamp()}") / path.name
    if not copy.exists():
        path.download(copy)
    return copy


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix
