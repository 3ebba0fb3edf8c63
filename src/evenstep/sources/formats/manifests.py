"""`dataset=manifest`: a table of path and label, and optionally weight and split."""

import os
import re
import unicodedata
from array import array
from pathlib import Path

import numpy as np

from evenstep.errors import UserError
from evenstep.sources.decoding import SUFFIXES, is_clutter, unreadable
from evenstep.sources.formats.tables import canonical, read_number, read_table
from evenstep.sources.image_files import (
    SPLIT_NAMES,
    ImageFiles,
    existing_root,
    labels_as_targets,
    split_named,
)
from evenstep.sources.index import Index, Texts, cached, pack

LABEL_HEADINGS = ("label", "class", "classname", "category", "target")
_COLUMNS = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image"),
    "label": LABEL_HEADINGS,
    "weight": ("weight", "weights"),
    "split": ("split",),
}
_SPLITS = list(SPLIT_NAMES)


def manifest(
    root: str | None,
    split: str = "train",
    file: str | None = None,
    classes: list[str] | None = None,
    skip_unreadable: bool = False,
) -> ImageFiles | None:
    """One split of the images listed in a CSV or TSV file, or None if that split has no rows.

    Args:
        root: The table itself, or the folder that the image paths are relative to.
        split: `train`, `val` or `test`.
        file: The table's path, relative to the folder `root`. None looks for it there.
        classes: The class names in label order. None takes them from the training split.
        skip_unreadable: Leave out images that cannot be decoded, instead of failing on them.
    """
    folder = existing_root(root, "manifest")
    folder, tables = (
        (folder.parent, [folder]) if folder.is_file() else (folder, _find(folder, file))
    )
    index = cached("manifest", repr((folder, tables)), lambda: _read(folder, tables))
    if not len(records := np.flatnonzero(index["splits"] == _SPLITS.index(split))):
        if split == "train":
            raise UserError(f"{tables[0]} has no row to train on.")
        return None
    if classes is None:
        labels = Texts(index["label_names"])
        classes = in_natural_order(
            [labels[n] for n in np.unique(index["labels"][index["splits"] == 0])]
        )
    mine = {**index, "labels": index["labels"][records]}
    targets = labels_as_targets(mine, classes, f"the {split} split of {tables[-1]}")
    dataset = ImageFiles(folder, Texts(index["names"]), targets, classes)
    dataset.rows = records
    if split == "train" and not np.isnan(weights := index["weights"][records]).all():
        dataset.weights = weights
    if skip_unreadable:
        dataset.skip_unreadable()
    elif not any(Path(dataset.name_of(n)).exists() for n in range(min(len(dataset), 20))):
        raise unreadable(dataset.name_of(0), f"there is no such file (paths start from {folder})")
    return dataset


def in_natural_order(labels: list[str]) -> list[str]:
    """Sorts labels, numerically if all are numbers, so that label 10 comes after label 9."""
    if all(re.fullmatch(r"[0-9]+", label) for label in labels):
        return sorted(labels, key=lambda label: (int(label), label))
    return sorted(labels)


def _find(folder: Path, file: str | None) -> list[Path]:
    if file is not None:
        return [folder / Path(file).expanduser()]
    tables = sorted(
        path
        for path in folder.iterdir()
        if path.suffix.lower() in (".csv", ".tsv") and not is_clutter(path.name)
    )
    named = [path for path in tables if path.stem.lower() == "manifest"]
    by_split = [path for path in tables if split_named(path.stem)]
    if len(named or tables) == 1:
        return named or tables
    if not named and [split_named(path.stem) for path in by_split].count("train") == 1:
        return by_split
    names = ", ".join(path.name for path in tables) or "no CSV or TSV file"
    raise UserError(f"dataset.root={folder} holds {names}.\nName the manifest: dataset.file=NAME.")


def _read(folder: Path, tables: list[Path]) -> tuple[Index, list[str]]:
    names, labels, splits, weights = bytearray(), array("q"), array("b"), array("d")
    numbers: dict[str, int] = {}
    for table in tables:
        own_split = split_named(table.stem) if len(tables) > 1 else "train"
        for place, cells in read_table(table, _COLUMNS, ("path", "label"), _without_header):
            split = split_named(cells["split"]) if "split" in cells else own_split
            if split is None:
                raise UserError(f"{place}: the split {cells['split']!r} is not train, val or test.")
            for name in ("path", "label"):
                if not cells[name] or "\n" in cells[name]:
                    raise UserError(f"{place} has no {name}, or a quote that is left open.")
            names += os.fsencode(_on_disk(folder, cells["path"].replace("\\", "/"))) + b"\0"
            labels.append(numbers.setdefault(canonical(cells["label"]), len(numbers)))
            splits.append(_SPLITS.index(split))
            weighs = "weight" in cells and split == "train"
            weights.append(read_number(cells["weight"], place) if weighs else np.nan)
    index: Index = {
        "names": np.frombuffer(names, np.uint8),
        "labels": np.array(labels, np.int64),
        "label_names": pack(numbers),
        "splits": np.array(splits, np.int8),
        "weights": np.array(weights),
    }
    return index, [str(table) for table in tables]


def _without_header(cells: list[str]) -> list[str] | None:
    is_data = len(cells) == 2 and cells[0].lower().endswith(SUFFIXES)
    return ["path", "label"] if is_data else None


def _on_disk(folder: Path, name: str) -> str:
    """The Unicode form (NFC or NFD) of the name that exists on disk. The table's may differ."""
    if name.isascii():
        return name
    spellings = (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD")))
    return next((each for each in spellings if (folder / each).exists()), name)
