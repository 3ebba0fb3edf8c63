"""Finds a manifest's tables, and the images that their rows name."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from evenstep.errors import UserError
from evenstep.sources.advice import listed, setting
from evenstep.sources.decoding import SUFFIXES, is_clutter
from evenstep.sources.formats.tables import JSON_SUFFIXES, canonical
from evenstep.sources.split_names import (
    HELD_OUT,
    SPLITS,
    SplitSources,
    checked_splits,
    refuse_left_out,
    refuse_overlap,
    split_in,
    split_named,
    splits_of,
)
from evenstep.stores.url import Url, is_url

# A kind of table is looked for only if there is none of the kinds before it.
_KINDS = ((".csv", ".tsv"), JSON_SUFFIXES, (".txt",))


@dataclass(frozen=True)
class Source:
    """A table, the split of its rows unless they name their own, and where their paths start."""

    path: Path
    split: str = "train"
    image_dir: str = ""


def find_tables(
    root: Path, file: str | None, splits: SplitSources | None
) -> tuple[list[Source], list[str]]:
    """The tables that `dataset.root`, `dataset.file` and `dataset.splits` mean, and notes."""
    folder = root.parent if root.is_file() else root
    if splits is not None:
        if file is not None or root.is_file():
            raise UserError(
                "dataset.splits names the tables, and so does dataset.file or dataset.root.\n"
                "Keep dataset.splits, with the tables' folder as dataset.root."
            )
        given = checked_splits(splits)
        refuse_overlap(given)
        return [Source(folder / name, split) for split in given for name in given[split]], []
    if root.is_file() or file is not None:
        return [Source(root if root.is_file() else folder / Path(file or "").expanduser())], []
    files = sorted(path for path in folder.iterdir() if not is_clutter(path.name))
    kinds = [[path for path in files if path.suffix.lower() in kind] for kind in _KINDS]
    tables = kinds[0] or kinds[1]
    found = (
        _chosen(folder, tables) if tables else _beside_images(files) or _chosen(folder, kinds[2])
    )
    others = [path.name for path in kinds[0] + kinds[1] if all(path != s.path for s in found)]
    if len(found) == 1 and not others and split_named(found[0].path.stem) in (None, "train"):
        return found, []
    note = "Tables: " + ", ".join(f"{s.split} is {s.path.relative_to(folder)}" for s in found)
    left_out = f" Left out: {listed(others)} (see dataset.splits)." if others else ""
    return found, [f"{note}.{left_out}"]


def _chosen(folder: Path, tables: list[Path]) -> list[Source]:
    named = [path for path in tables if path.stem.lower() == "manifest"]
    splits = splits_of([path.stem for path in tables], by_words=False)
    by_split = [Source(p, str(s)) for p, s in zip(tables, splits, strict=True) if s in SPLITS]
    if len(named or tables) == 1:
        return [Source((named or tables)[0])]
    if not named and [source.split for source in by_split].count("train") == 1:
        # Tables such as `test_ids.csv` and `train_meta.csv` are more often not labels.
        others = [p for p, s in zip(tables, splits, strict=True) if s not in SPLITS]
        for_val = [path.name for path in others if split_in(path.stem) in ("val", HELD_OUT)]
        refuse_left_out(for_val, {source.split: source.path.name for source in by_split})
        return by_split
    raise UserError(
        f"dataset.root={folder} holds {listed((p.name for p in tables), 10) or 'no table'}.\n"
        "Name the manifest with dataset.file=NAME, or one for each split with "
        "'dataset.splits={train:NAME,val:NAME}'."
    )


def _beside_images(folders: list[Path]) -> list[Source]:
    """Hugging Face's layout: `train/metadata.jsonl`, with paths that start from `train/`."""
    found = []
    for folder in folders:
        tables = [p for name in ("metadata.jsonl", "metadata.csv") if (p := folder / name).exists()]
        if tables and (split := split_named(folder.name)):
            found.append(Source(tables[0], split, folder.name))
    return found if any(source.split == "train" for source in found) else []


class ImageFinder:
    """Gives the name on disk of a row's image, which may differ in Unicode form or extension.

    Args:
        folder: The folder that paths start from.
        extension: What to add to a path that lacks it. None adds the one that is on disk.
    """

    def __init__(self, folder: Path, extension: str | None) -> None:
        self.folder, self.extension = folder, extension and f".{extension.lstrip('.')}"
        self.listings: dict[str, Mapping[str, list[str]]] = {}  # by folder: names by stem
        self.watched: set[str] = set()  # the folders whose content decided a name
        self.completed = 0

    def on_disk(self, name: str, place: str) -> str | None:
        """The path to read for `name`, or None for an id with no file. `place` names its row."""
        if self.extension and not name.endswith(self.extension):
            name += self.extension
        if not name.isascii():
            self.watched.add(str((self.folder / name).parent))
            spellings = (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD")))
            name = next((each for each in spellings if self._has(each)), name)
        if self.extension or name.lower().endswith(SUFFIXES):
            return name
        parent, slash, stem = name.rpartition("/")
        matches = self._listing(parent + slash).get(canonical(stem))
        if not matches:  # or the file system ignores case
            return name if is_file(self.folder / name) else None
        if stem in matches:
            return name
        if len(matches) > 1:
            choices = (setting("dataset.extension", Path(each).suffix[1:]) for each in matches)
            raise UserError(
                f"{place}: {name} could be {' or '.join(matches)}.\nSet {' or '.join(choices)}."
            )
        self.completed += 1
        return parent + slash + matches[0]

    def _has(self, name: str) -> bool:
        if not is_url(self.folder):
            return is_file(self.folder / name)
        parent, slash, own = name.rpartition("/")  # one listing spares a request a row
        stem = own.rpartition(".")[0] if own.lower().endswith(SUFFIXES) else own
        return own in self._listing(parent + slash).get(canonical(stem), ())

    def _listing(self, parent: str) -> Mapping[str, list[str]]:
        if parent not in self.listings:
            self.watched.add(str(self.folder / parent))
            by_stem = self.listings[parent] = defaultdict(list)
            for name in _names_in(self.folder / parent)[1]:
                stem = name.rpartition(".")[0] if name.lower().endswith(SUFFIXES) else name
                by_stem[canonical(stem)].append(name)
        return self.listings[parent]


def folders_with(folder: Path, name: str) -> list[str]:
    """The folders, up to two levels below `folder`, from which `name` leads to a file."""

    def inside(parent: Path) -> list[Path]:
        return [parent / child for child in _names_in(parent)[0] if not is_clutter(child)]

    endings = ("",) if is_url(folder) else ("", *SUFFIXES, *map(str.upper, SUFFIXES))
    near = [folder, *(each for child in inside(folder) for each in (child, *inside(child)))]
    return [
        str(each.relative_to(folder))
        for each in near
        if any(is_file(f"{each / name}{ending}") for ending in endings)
    ]


def is_file(path: Path | str) -> bool:
    """Unlike `Path.is_file`, it raises for no name."""
    return Url.of(str(path)).is_file() if is_url(path) else os.path.isfile(path)  # noqa: PTH113


def _names_in(folder: Path) -> tuple[list[str], list[str]]:
    """Of its folders and of its files, in order."""
    if isinstance(folder, Url):
        folders, files = ([each.name for each in kind] for kind in folder.children())
    else:
        _, folders, files = next(os.walk(folder), ("", [], []))
    return sorted(folders), sorted(files)
