"""`dataset=arrays`: inputs and labels in `.npz` or `.npy` files."""

import zipfile
import zlib
from pathlib import Path
from typing import Any, Literal

import numpy as np

from evenstep.errors import UserError
from evenstep.sources.arrays import ArrayDataset
from evenstep.sources.formats.array_names import Stored, find_arrays
from evenstep.sources.image_files import labels_as_targets
from evenstep.sources.index import pack
from evenstep.sources.roots import existing_root
from evenstep.sources.split_names import SplitSources, split_of_cell


def array_files(
    root: str | None,
    split: str = "train",
    *,
    splits: SplitSources | None = None,
    label_type: Literal["class", "number"] | None = None,
    split_column: str | bool | None = None,
    group_column: str | None = None,
) -> ArrayDataset | None:
    """One split of a dataset in NumPy files, or None if that split does not exist.

    Args:
        root: An `.npz` file, or a folder of `.npz` or `.npy` files.
        split: `train`, `val` or `test`.
        splits: The names of each split's inputs and labels. None takes usual names, such as
            `x` and `y` in `train.npz`, `x_train` or `train_images`.
        label_type: What a label is. None takes floats as numbers, and the rest as classes.
        split_column: The array that names each record's split. None is `split`; False reads none.
        group_column: The array of each training record's group, which a holdout keeps together.
    """
    folder = existing_root(root, "arrays")
    wanted: dict[str, str | None] = {} if group_column is None else {"group": group_column}
    named = split_column if isinstance(split_column, str) else None
    found, columns, notes = find_arrays(
        folder, splits, wanted if split_column is False else wanted | {"split": named}
    )
    is_dealt = "split" in columns and split not in found.keys() - {"train"}
    if split not in found and not is_dealt:
        return None
    source = found["train" if is_dealt else split]
    x, y = load_array(*source[0]), _labels(source[1], label_type)
    if x.ndim == 0 or x.dtype.kind not in "biuf":
        raise UserError(f"the {split} split's x in {folder} is not an array of numbers.")
    if len(x) != len(y):
        raise UserError(f"the {split} split in {folder} has {len(x):,} x but {len(y):,} y.")
    classes = None
    if y.dtype.kind in "US":
        classes = np.unique(_labels(found["train"][1], label_type).astype(str)).tolist()
        names, labels = np.unique(y.astype(str), return_inverse=True)
        index = {"labels": labels, "label_names": pack(names)}
        y = labels_as_targets(index, classes, f"the {split} split")
    elif label_type is None and y.dtype.kind == "f" and y.size == len(y) and not (y % 1).any():
        notes.append("The labels are floats. If they are classes, set dataset.label_type=class.")
    rows = _rows_of(split, columns["split"], len(x)) if is_dealt else slice(None)
    if is_dealt and not len(y[rows]) and split != "train":
        return None
    dataset = ArrayDataset(x[rows], y[rows], classes)
    if split == "train" and "group" in columns:
        dataset.groups = _column(columns["group"], len(x))[rows]
    dataset.plan_notes = notes if split == "train" else []
    return dataset


def load_array(path: Path, name: str = "") -> np.ndarray:
    """A memory-mapped `.npy` file, or one array of a `.npz` file."""
    try:
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            return content
        with content:
            if name not in content:
                raise UserError(
                    f"{path} holds {', '.join(content)}, but no {name}.\n"
                    "Save it with np.savez(path, x=inputs, y=labels)."
                )
            return content[name]
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        pickled = "pickle" in str(error) or "Python objects" in str(error)
        cause = "it is not a plain array of numbers or text" if pickled else error
        raise UserError(f"{path} cannot be read: {cause}.") from error


def _column(stored: Stored, count: int) -> np.ndarray:
    if (values := load_array(*stored)).shape != (count,):
        raise UserError(
            f"{stored.path}: {stored.member or 'the array'} has the shape {values.shape}. "
            f"Save one value for each of the {count:,} records."
        )
    return values


def _rows_of(split: str, stored: Stored, count: int) -> Any:
    names, codes = np.unique(_column(stored, count).astype(str), return_inverse=True)
    is_mine = [split_of_cell(name, str(stored.path)) == split for name in names.tolist()]
    return np.flatnonzero(np.array(is_mine)[codes])


def _labels(stored: Stored, label_type: str | None) -> np.ndarray:
    if (y := load_array(*stored)).ndim == 0:
        raise UserError(f"{stored.path} holds one label. Save one for each record.")
    if y.ndim == 2 and y.shape[1] == 1 and (y.dtype.kind != "f" or label_type):
        y = y[:, 0]
    if label_type == "number":
        if y.dtype.kind not in "biuf":
            raise UserError(f"the labels in {stored.path} are text. Set dataset.label_type=class.")
        return y.astype(np.float32)
    if label_type == "class" and y.dtype.kind not in "US":
        if y.ndim == 2 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
            return y.argmax(1)  # one-hot
        if y.ndim != 1 or (y % 1).any():
            raise UserError(
                f"the labels in {stored.path} are not one whole number for each record.\n"
                "Set dataset.label_type=number."
            )
        return y.astype(np.int64)
    return y
