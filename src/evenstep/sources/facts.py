"""Values that a config reads from the data with `${data:name}`, such as the number of classes."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch.utils.data import ConcatDataset

from evenstep.errors import UserError, nearest
from evenstep.rng import seed_globals
from evenstep.sources.buckets import without_buckets
from evenstep.sources.decoding import Unreadable
from evenstep.sources.images import image_tensor, input_of
from evenstep.sources.kinds import is_iterable, unwrapped
from evenstep.sources.labels import classes_of, target_width, targets_of
from evenstep.sources.splits import Splits


def _num_classes(splits: Splits) -> int:
    """How many outputs a model needs: one for each class, or for each number of a target."""
    if (classes := classes_of(splits.train)) is not None:
        return len(classes)
    if (width := target_width(splits.train)) is not None:
        return width
    found = [targets_of(split) for split in (splits.train, splits.val) if split is not None]
    if found[0] is None or found[0].dtype.kind not in "iub":
        raise ValueError("dataset.train has neither `classes` nor integer `targets`")
    return 1 + max(int(targets.max()) for targets in found if targets is not None)


def _channels(splits: Splits) -> int:
    seed_globals(0, "facts", 0)
    train = splits.train
    # From a copy, since an iterable may remember how far it has been read.
    item = next(iter(copy.deepcopy(train))) if is_iterable(train) else train[0]
    return image_tensor(input_of(item)).shape[0]


_FACTS: dict[str, Callable[[Splits], Any]] = {
    "num_classes": _num_classes,
    "classes": lambda splits: classes_of(splits.train),
    "channels": _channels,
    "train_records": lambda splits: len(splits.train),
}


def find_fact(name: str, splits: Splits, key: str) -> Any:
    """A plain attribute of the training set (say `vocabulary_size`), or one of `_FACTS`."""
    splits = replace(splits, train=without_buckets(splits.train))
    dataset = splits.train
    while not hasattr(dataset, name) and hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    own = getattr(dataset, name, None)
    try:
        if own is None and isinstance(dataset, ConcatDataset) and name not in _FACTS:
            first, *others = (_plain(_attribute(part, name)) for part in dataset.datasets)
            own = first if all(each == first for each in others) else None
        if own is not None and name != "classes":
            return _plain(own)
    except TypeError as error:
        if name not in _FACTS:
            raise UserError(
                f"{key} asks for ${{data:{name}}}, which holds a {error}.\n"
                "It may hold numbers and texts, and lists and dicts of them."
            ) from error
    if name not in _FACTS:
        raise UserError(
            f"{key} asks for ${{data:{name}}}, which is no attribute of dataset.train.\n"
            + nearest(name, _FACTS)
        )
    try:
        return _FACTS[name](splits)
    except Unreadable:
        raise
    except (TypeError, ValueError, UserError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UserError(
            f"{key} asks for ${{data:{name}}}, but {cause}.\nGive the value yourself: {key}=..."
        ) from error


def _attribute(dataset: Any, name: str) -> Any:
    return getattr(unwrapped(dataset)[0], name, None)


def _plain(value: Any) -> Any:
    """As a config can hold it."""
    if hasattr(value, "tolist"):  # of NumPy or torch
        return _plain(value.tolist())
    if isinstance(value, Mapping):
        return {_plain(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, int | float | str | None):
        return value
    raise TypeError(type(value).__name__)
