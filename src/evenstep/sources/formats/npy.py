"""`dataset=arrays`: `train.npz` with `x` and `y`, or `train_x.npy` and `train_y.npy`."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from evenstep.errors import UserError
from evenstep.sources.arrays import ArrayDataset
from evenstep.sources.image_files import SPLIT_NAMES, existing_root, labels_as_targets
from evenstep.sources.index import pack


def array_files(root: str | None, split: str = "train") -> ArrayDataset | None:
    """One split of a dataset in NumPy files, or None if that split does not exist.

    Args:
        root: The folder with `SPLIT.npz` (keys `x` and `y`), or `SPLIT_x.npy` and `SPLIT_y.npy`.
        split: `train`, `val` or `test`.
    """
    folder = existing_root(root, "arrays")
    if (x := _column(folder, split, "x")) is None:
        if split != "train":
            return None
        raise UserError(f"dataset.root={folder} has neither train.npz nor train_x.npy.")
    y, training_y = _labels(folder, split), _labels(folder, "train")
    if x.ndim == 0 or x.dtype.kind not in "biuf":
        raise UserError(f"the {split} split's x in {folder} is not an array of numbers.")
    if len(x) != len(y):
        raise UserError(f"the {split} split in {folder} has {len(x):,} x but {len(y):,} y.")
    if y.dtype.kind not in "US":
        return ArrayDataset(x, y)
    classes = np.unique(training_y.astype(str)).tolist()
    names, labels = np.unique(y.astype(str), return_inverse=True)
    index = {"labels": labels, "label_names": pack(names)}
    return ArrayDataset(x, labels_as_targets(index, classes, f"the {split} split"), classes)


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


def _column(folder: Path, split: str, name: str) -> np.ndarray | None:
    files = (file for s in SPLIT_NAMES[split] for file in (f"{s}_{name}.npy", f"{s}.npz"))
    path = next((folder / file for file in files if (folder / file).is_file()), None)
    return None if path is None else load_array(path, name)


def _labels(folder: Path, split: str) -> np.ndarray:
    if (y := _column(folder, split, "y")) is None or y.ndim == 0:
        raise UserError(f"dataset.root={folder} has {split}_x.npy, but no labels in {split}_y.npy.")
    return y[:, 0] if y.ndim == 2 and y.shape[1] == 1 and y.dtype.kind != "f" else y
