"""What kind of object a dataset is."""

from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, Subset

from evenstep.errors import UserError
from evenstep.rng import Ints
from evenstep.sources.dataset import about


def is_iterable(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")


def length_of(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None


def unwrapped(dataset: Any) -> tuple[Any, Ints | None]:
    """The dataset inside any Subset wrappers, and the indices they select (None for all)."""
    subset = None
    while type(dataset) is Subset:
        indices = np.asarray(dataset.indices, dtype=np.int64)
        dataset, subset = dataset.dataset, indices if subset is None else indices[subset]
    return dataset, subset


def checked(split: str, dataset: Any) -> Any:
    needs = "__iter__" if is_iterable(dataset) else "__len__"
    if isinstance(dataset, str | dict) or not hasattr(dataset, needs):
        raise UserError(
            f"dataset.{split} gave {type(dataset).__name__}, which is not a dataset.\n"
            "Its _target_ must make something with __len__ and __getitem__, or with __iter__."
        )
    if hasattr(dataset, "__next__") and not isinstance(dataset, IterableDataset):
        raise UserError(
            f"dataset.{split} gave an iterator, which can be read only once.\n"
            "Wrap it in an IterableDataset whose __iter__ starts it afresh."
        )
    if length_of(dataset) == 0:
        raise UserError(f"dataset.{split} is empty. Check its path and arguments.")
    return dataset


def notes_of(dataset: Any) -> list[str]:
    return list(about(dataset).plan_notes)
