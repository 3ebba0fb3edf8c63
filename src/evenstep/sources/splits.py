"""The training, validation and test sets of a run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.utils.data import Subset

from evenstep.errors import UserError
from evenstep.keys import Ints, derive, root_key
from evenstep.sources.labels import targets_of


@dataclass
class Splits:
    train: Any
    val: Any = None
    collate: Callable[[list[Any]], Any] | None = None
    notes: list[str] = field(default_factory=list)


def choose_splits(load: Callable[[str], Any], val_fraction: float = 0.0) -> Splits:
    """Decides what to validate on. `load(split)` gives a dataset or None."""
    if not 0 <= val_fraction < 1:
        raise UserError(f"dataset.val_fraction={val_fraction}, but it must be from 0 to below 1.")
    train = _checked("train", load("train"))
    if val_fraction:
        kept, held_out = carve(train, val_fraction)
        how = "stratified by class" if targets_of(train) is not None else "at random: no targets"
        note = f"Validation is {len(held_out):,} records carved from dataset.train ({how})."
        return Splits(Subset(train, kept), Subset(train, held_out), notes=[note])  # type: ignore[arg-type]
    if (val := load("val")) is not None:
        return Splits(train, _checked("val", val))
    if (test := load("test")) is not None:
        note = "Validation uses the test split. To keep it unseen, set dataset.val_fraction=0.1."
        return Splits(train, _checked("test", test), notes=[note])
    note = "There is no validation data, so no best.pt. dataset.val_fraction=0.1 carves some."
    return Splits(train, notes=[note])


def carve(dataset: Any, fraction: float) -> tuple[Ints, Ints]:
    """The records to keep and those to hold out, the same for every seed of a run."""
    order = stratified_order(dataset)
    count = round(len(order) * fraction)
    if not 0 < count < len(order):
        raise UserError(
            f"dataset.val_fraction={fraction} of {len(order)} records leaves "
            f"{'training' if count else 'validation'} empty. Move it towards 0.5."
        )
    # Evenly spaced picks from records grouped by class take each class's share, to within one.
    picks = ((np.arange(count) + 0.5) * len(order) / count).astype(np.int64)
    return np.sort(np.delete(order, picks)), np.sort(order[picks])


def stratified_order(dataset: Any) -> Ints:
    """All records, grouped by class and shuffled within each."""
    keys = derive(root_key(0, "split"), np.arange(len(dataset)))
    targets = targets_of(dataset)
    return np.lexsort((keys,) if targets is None else (keys, targets))


def _checked(split: str, dataset: Any) -> Any:
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise UserError(
            f"dataset.{split} gave {type(dataset).__name__}, which is not a map-style dataset.\n"
            "It needs __len__ and __getitem__."
        )
    if len(dataset) == 0:
        raise UserError(f"dataset.{split} is empty. Check its path and arguments.")
    return dataset
