"""What a dataset's files or arrays hold, so that a resume can tell if they have changed.

It does not depend on where the files are or when they were written. It calls no `__getitem__`.
"""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, TensorDataset

from evenstep.sources.arrays import ArrayDataset
from evenstep.sources.buckets import without_buckets
from evenstep.sources.dataset import about
from evenstep.sources.decoding import Unreadable
from evenstep.sources.digest import digest
from evenstep.sources.image_files import ImageFiles
from evenstep.sources.index import stamps
from evenstep.sources.kinds import is_iterable, length_of, unwrapped
from evenstep.sources.labels import classes_of, targets_of
from evenstep.sources.splits import Splits
from evenstep.stores.url import is_url

# Larger data is sampled at even intervals, so that a start stays quick.
_MAX_BYTES = 256 * 2**20
_MAX_FILES = 2048
_FEW_FILES = 4  # all that is read of a store

Contents = dict[str, Any]


def contents_of_splits(splits: Splits) -> Contents:
    found = {f"training {name}": value for name, value in contents_of(splits.train).items()}
    found["validation size"] = 0 if splits.val is None else length_of(splits.val)
    if splits.val is not None:
        if not is_iterable(splits.val):
            found["validation labels"] = digest([targets_of(splits.val), classes_of(splits.val)])
        if unwrapped(splits.val)[0] is not unwrapped(without_buckets(splits.train))[0]:
            found |= {f"validation {name}": each for name, each in contents_of(splits.val).items()}
    for name, extra in splits.extra.items():
        own = {"size": length_of(extra), **contents_of(extra)}
        found |= {f"extra_val.{name} {key}": value for key, value in own.items()}
    return found


def changes(then: Contents, now: Contents) -> dict[str, tuple[Any, Any]]:
    """What differs of what was recorded. An extra validation set may have been dropped, and
    files may have moved to a store, where less of them is read."""
    return {
        key: (old, now.get(key))
        for key, old in then.items()
        if old != now.get(key)
        and (key in now or not (key.startswith("extra_val.") or key.endswith("file contents")))
    }


def can_look_into(dataset: Any) -> bool:
    """Whether `contents_of` says all that a record depends on."""
    getter = getattr(type(dataset), "__getitem__", None)
    is_plain = any(getter is kind.__getitem__ for kind in (ArrayDataset, TensorDataset, ImageFiles))
    return is_plain or isinstance(about(dataset).content_id, str)


def contents_of(dataset: Any) -> Contents:
    """Empty for a dataset that evenstep cannot look into, unless it has a `content_id`."""
    dataset = unwrapped(without_buckets(dataset))[0]
    found = {}
    if isinstance(own := about(dataset).content_id, str):
        found["content_id"] = own
    if (keys := about(dataset).content_keys) is not None:
        found["inputs"] = digest(keys)
    if found:
        return found
    if isinstance(dataset, ConcatDataset):
        parts = enumerate(map(contents_of, dataset.datasets))
        return {f"part {n} {name}": value for n, part in parts for name, value in part.items()}
    if isinstance(dataset, ArrayDataset):
        return {"x": _of_array(dataset.x), "y": _of_array(dataset.targets)}
    if isinstance(dataset, TensorDataset):
        return {f"tensor {n}": _of_array(each) for n, each in enumerate(dataset.tensors)}
    if isinstance(dataset, ImageFiles):
        dataset.read_ahead(_sample(len(dataset), 0, _FEW_FILES))
        found = _of_files(list(dataset.files()), len(dataset), dataset.encoded)
        return found | {"labels": _of_array(dataset.targets)}
    if any(each.__module__.startswith("torchvision.datasets") for each in type(dataset).__mro__):
        return _of_torchvision(dataset)
    return {}


def _of_torchvision(dataset: Any) -> Contents:
    if isinstance(data := getattr(dataset, "data", None), np.ndarray | torch.Tensor):
        return {"x": _of_array(data)}
    if not hasattr(dataset, "class_to_idx") or not hasattr(dataset, "samples"):
        return {}
    paths = [str(sample[0]) for sample in dataset.samples]  # as ImageFolder has them
    return _of_files(paths, len(paths), lambda record: Path(paths[record]).read_bytes())


def _of_files(paths: Sequence[str], records: int, read: Callable[[int], bytes]) -> Contents:
    def hashed(sample: range) -> str:
        content = hashlib.sha256()
        for record in sample:
            with suppress(OSError, Unreadable):  # training names such a file if it reaches it
                content.update(read(record))
        return content.hexdigest()[:16]

    sizes, is_remote = stamps(paths)[:, 1].astype("<i8"), is_url(paths[0])
    paths = [path.partition(":/")[2] for path in paths] if is_remote else paths
    start = len(os.path.commonpath([min(paths), max(paths)]))
    names = [path[start:] for path in paths]
    found = {
        "file names": digest(os.fsencode("\0".join(names))),
        "file sizes": f"{sizes.sum():,} bytes, {digest(sizes)}",
        "sampled records": hashed(_sample(records, 0, _FEW_FILES)),
    }
    if not is_remote:
        found["file contents"] = hashed(_sample(records, int(sizes.sum()), _MAX_FILES))
    return found


def _of_array(array: np.ndarray | torch.Tensor) -> str:
    rows = _sample(len(array), array.nbytes, len(array))
    blocks = (rows[start : start + 1024] for start in range(0, len(rows), 1024))
    hashes = [digest(array[block.start : block.stop : block.step]) for block in blocks]
    return f"shape {list(array.shape)}, {digest(hashes)}"


def _sample(count: int, size: int, most: int) -> range:
    return range(0, count, max(1, -(-size // _MAX_BYTES), -(-count // max(most, 1))))
