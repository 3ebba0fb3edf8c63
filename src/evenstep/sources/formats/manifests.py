"""`dataset=manifest`: a table of path and label, and optionally weight and split."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np

from evenstep.errors import UserError
from evenstep.refusals import refuse
from evenstep.sources.advice import listed, setting
from evenstep.sources.formats.label_cells import doubts_about_classes, in_natural_order, label_sets
from evenstep.sources.formats.manifest_columns import ColumnKeys
from evenstep.sources.formats.manifest_files import find_tables, folders_with, is_file
from evenstep.sources.formats.manifest_rows import Reading
from evenstep.sources.formats.tables import TableOptions
from evenstep.sources.image_files import ImageFiles, labels_as_targets
from evenstep.sources.index import Index, Texts, cached, pack
from evenstep.sources.roots import existing_root
from evenstep.sources.split_names import SPLITS, SplitSources, split_in

_Labelled = tuple[np.ndarray, list[str] | None, list[str]]  # targets, classes and notes


def manifest(
    root: str | None,
    split: str = "train",
    file: str | None = None,
    classes: list[str] | None = None,
    skip_unreadable: bool = False,
    *,
    splits: SplitSources | None = None,
    encoding: str | None = None,
    header: list[str] | None = None,
    delimiter: str | None = None,
    path_column: str | None = None,
    label_column: str | list[str] | None = None,
    weight_column: str | bool | None = None,
    split_column: str | bool | None = None,
    group_column: str | None = None,
    label_type: Literal["class", "number", "multi_label"] | None = None,
    label_separator: str | None = None,
    image_dir: str | dict[str, str] | None = None,
    extension: str | None = None,
    cache_gb: float | None = None,
) -> ImageFiles | None:
    """One split of the images listed in a table, or None if that split has no rows.

    Args:
        root: The table itself, or the folder that the image paths are relative to. It may be a URL.
        split: `train`, `val` or `test`.
        file: The table's path, relative to the folder `root`. None looks for it there.
        classes: The class names in label order. None takes them from the training split.
        skip_unreadable: Leave out images that cannot be decoded, instead of failing on them.
        splits: The table or tables of each split, relative to `root`. None goes by their names.
        encoding: The tables' encoding. None is UTF-8.
        header: The headings of a table that has no header row.
        delimiter: What separates their cells: one character, or `tab`. None finds it in the header.
        path_column: The heading of the images' paths. None takes a usual one, as below.
        label_column: The heading of the labels, or one for each number or each possible label.
        weight_column: The heading of the sampling weights. False reads none.
        split_column: The heading of each row's split. False reads none.
        group_column: The heading of each row's group, such as a patient. A holdout keeps it whole.
        label_type: What a label is. None is `class`, but refuses labels that look otherwise.
        label_separator: What separates a cell's labels. None looks for `|`, `;` or `,`.
        image_dir: The folder that the paths start from, relative to `root`; or one for each split.
        extension: What to add to paths that lack it. None adds the one that is on disk.
        cache_gb: For a `root` in an object store: keep up to so many GB of it on this disk.
    """
    path = existing_root(root, "manifest")
    folder = path.parent if path.is_file() else path
    sources, notes = find_tables(path, file, splits)
    labels = [label_column] if isinstance(label_column, str) else list(label_column or ())
    if len(labels) > 1 and label_type not in ("number", "multi_label"):
        raise UserError(
            "dataset.label_column names several columns.\nSet dataset.label_type=number or, if "
            "each holds 0 or 1, dataset.label_type=multi_label."
        )
    options = TableOptions(header, delimiter, encoding)
    columns = ColumnKeys(path_column, labels, weight_column, split_column, group_column, options)
    reading = Reading(folder, sources, columns, label_type, _by_split(image_dir), extension)
    index = cached("manifest", repr(reading), reading.index)
    if not len(records := np.flatnonzero(index["splits"] == SPLITS.index(split))):
        if split == "train":
            raise UserError(f"{sources[0].path} has no row to train on.")
        return None
    targets, classes, label_notes = _labelled(reading, index, split, classes, label_separator)
    dataset = ImageFiles(folder, Texts(index["names"]), targets, classes)
    dataset.rows = records
    if group_column is not None:
        dataset.groups = index["groups"][records]
    if split == "train":
        dataset.plan_notes += [*notes, *Texts(index["notes"]), *label_notes]
        if not np.isnan(weights := index["weights"][records]).all():
            dataset.weights = weights
    # Even when skipping: if no image is there, it is the paths that are wrong.
    if not any(map(is_file, _some_files(dataset, every=skip_unreadable))):
        raise _not_found(reading, index, dataset.name_of(0))
    _settle_repeats(dataset, index, split, merge=label_type == "multi_label")
    dataset.cache_on_disk(cache_gb)
    if skip_unreadable:
        dataset.skip_unreadable()
    elif stray := Texts(index["stray"])[SPLITS.index(split)]:
        raise UserError(f"{stray}\nRemove such rows, or set dataset.skip_unreadable=true.")
    return dataset


def _by_split(image_dir: str | dict[str, str] | None) -> dict[str, str]:
    given = dict.fromkeys(SPLITS, image_dir) if isinstance(image_dir, str) else image_dir or {}
    if unknown := given.keys() - set(SPLITS):
        raise UserError(f"dataset.image_dir names {listed(unknown)}. Use train, val and test.")
    return {split: str(Path(name).expanduser()) for split, name in given.items()}


def _labelled(
    reading: Reading, index: Index, split: str, classes: list[str] | None, separator: str | None
) -> _Labelled:
    mine, training = index["splits"] == SPLITS.index(split), index["splits"] == 0
    if reading.has_numbers:
        numbers = index["numbers"][mine]
        if reading.label_type == "multi_label":
            return numbers, reading.columns.labels, []
        return numbers[:, 0] if numbers.shape[1] == 1 else numbers, None, []
    cells, trained = list(Texts(index["label_names"])), np.unique(index["labels"][training])
    column = f"`{Texts(index['label_heading'])[0]}` in {reading.sources[0].path.name}"
    where = f"the {split} split of {reading.sources[-1].path}"
    notes: list[str] = []
    if reading.label_type == "multi_label":
        sets, notes = label_sets(cells, separator, column)
        classes = classes or in_natural_order(list({each for n in trained for each in sets[n]}))
        return _multi_hot(sets, index["labels"][mine], classes, where), classes, notes
    if classes is None:
        classes = in_natural_order([cells[n] for n in trained])
        if reading.label_type is None:
            notes = doubts_about_classes(classes, int(training.sum()), column)
    labels = {**index, "labels": index["labels"][mine]}
    return labels_as_targets(labels, classes, where), classes, notes


def _multi_hot(
    sets: list[list[str]], codes: np.ndarray, classes: list[str], where: str
) -> np.ndarray:
    if not classes:
        raise UserError("no training record has a label. Check dataset.label_column.")
    used, rows = np.unique(codes, return_inverse=True)
    names = [name for code in used for name in sets[code]]
    flat = {"labels": np.arange(len(names)), "label_names": pack(names)}
    owners = np.repeat(np.arange(len(used)), [len(sets[code]) for code in used])
    hot = np.zeros((len(used), len(classes)), np.float32)
    hot[owners, labels_as_targets(flat, classes, where)] = 1
    return hot[rows]


def _settle_repeats(dataset: ImageFiles, index: Index, split: str, merge: bool) -> None:
    """Notes images that are listed again. With `merge`, their rows become one with every label."""
    images = index["first_rows"][dataset.rows]
    for number, other in enumerate(SPLITS):
        shared = np.flatnonzero(np.isin(images, index["first_rows"][index["splits"] == number]))
        if other != split and len(shared):
            refuse(
                "splits",
                f"{len(shared):,} image(s) are listed under both {split} and {other}, such as "
                f"{dataset.name_of(shared[0])}.\nList each under one split.",
            )
    _, firsts, groups = np.unique(images, return_index=True, return_inverse=True)
    if repeats := len(images) - len(firsts):
        fate = "add their labels to it" if merge else "count as records of their own"
        dataset.plan_notes.append(f"{repeats:,} row(s) of {split} repeat an image, and {fate}.")
        if merge:
            np.maximum.at(dataset.targets, firsts[groups], dataset.targets.copy())
            dataset.keep(np.sort(firsts))


def _some_files(dataset: ImageFiles, every: bool) -> Iterator[str]:
    return map(dataset.name_of, range(len(dataset) if every else min(len(dataset), 20)))


def _not_found(reading: Reading, index: Index, name: str) -> UserError:
    """The error for paths that lead nowhere, with the folders from which they would."""
    names, found = Texts(index["names"]), {}
    for number, row in zip(*np.unique(index["splits"], return_index=True), strict=True):
        split = SPLITS[number]
        path = names[row].removeprefix(f"{reading.image_dirs.get(split)}/")
        if folders := folders_with(reading.folder, path):
            found[split] = next((each for each in folders if split_in(each) == split), folders[0])
    cause = f"there is no such file (paths start from {reading.folder})"
    if not found or set(found.values()) == {"."}:
        return UserError(
            f"{name} cannot be read: {cause}.\n"
            "Name the folder that they start from: dataset.image_dir=FOLDER."
        )
    value = next(iter(found.values())) if len(set(found.values())) == 1 else found
    return UserError(
        f"{name} cannot be read: {cause}.\nFiles of such names are in "
        f"{listed(dict.fromkeys(found.values()))}. To read those, set "
        f"{setting('dataset.image_dir', value)}."
    )
