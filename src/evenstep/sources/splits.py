"""The training, validation and test sets of a run."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, Subset

from evenstep.errors import UserError, require_at_least
from evenstep.rng import Ints, derive, root_key
from evenstep.sources.labels import classes_of, targets_of

_NO_VALIDATION = "There is no validation data, so no best.pt. dataset.val_fraction=0.1 carves some."


@dataclass
class Splits:
    train: Any
    val: Any = None
    validates_on_test: bool = False
    notes: list[str] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)  # more validation sets, by name

    @property
    def validated(self) -> dict[str, Any]:
        """By what their metrics' names start with."""
        main = {} if self.val is None else {"val": self.val}
        return main | {f"val/{name}": each for name, each in self.extra.items()}

    def add_extra(self, name: str, dataset: Any) -> None:
        if name == "ema":
            raise UserError("dataset.extra_val.ema would share its metrics' names. Rename it.")
        self.extra[name] = checked(f"extra_val.{name}", dataset)
        check_same_classes(f"dataset.extra_val.{name}", dataset, classes_of(self.train))
        self.notes = [note for note in self.notes if note != _NO_VALIDATION] + notes_of(dataset)


@dataclass(frozen=True, kw_only=True)
class Holdout:
    """The `dataset` keys that hold out a validation set from the training set."""

    val_fraction: float = 0.0
    folds: int | None = None
    fold: int = 0
    split_seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.val_fraction < 1:
            raise UserError(
                f"dataset.val_fraction={self.val_fraction}, but it must be from 0 to below 1."
            )
        if self.folds is not None:
            require_at_least("dataset.folds", self.folds, 2)
            if self.val_fraction:
                raise UserError("dataset.folds and dataset.val_fraction are both set. Keep one.")
        if not 0 <= self.fold < (self.folds or 1):
            raise UserError(
                f"dataset.fold={self.fold}, but dataset.folds={self.folds or 'null'}.\n"
                "Folds count from 0 to below dataset.folds."
            )

    @property
    def key(self) -> str:
        return f"folds={self.folds}" if self.folds else f"val_fraction={self.val_fraction}"

    def carve(self, dataset: Any) -> tuple[Ints, Ints]:
        """The training and validation indices. They depend on `split_seed`, not the run's seed."""
        if is_iterable(dataset):
            raise UserError(
                f"dataset.{self.key} needs random access, but dataset.train is an iterable.\n"
                "Give dataset.val instead."
            )
        keys = derive(root_key(self.split_seed, "split"), np.arange(len(dataset)))
        targets = targets_of(dataset)
        order = np.lexsort((keys,) if targets is None else (keys, targets))
        # Stratifies: evenly spaced picks from records sorted by class keep the class ratios.
        if self.folds:
            if self.folds > len(order):
                raise UserError(
                    f"dataset.{self.key} is more than the {len(order):,} records. Lower it."
                )
            picks = np.arange(self.fold, len(order), self.folds)
        else:
            count = round(len(order) * self.val_fraction)
            picks = ((np.arange(count) + 0.5) * len(order) / max(count, 1)).astype(np.int64)
        if not 0 < len(picks) < len(order):
            one = math.ceil(100 / len(order)) / 100
            fix = f"Try dataset.val_fraction={one}" if len(order) > 1 else "It needs more data"
            raise UserError(
                f"dataset.{self.key} of {len(order)} records leaves "
                f"{'training' if len(picks) else 'validation'} empty. {fix}."
            )
        return np.sort(np.delete(order, picks)), np.sort(order[picks])


def choose_splits(load: Callable[[str], Any], holdout: Holdout) -> Splits:
    """Decides what to validate on. `load(split)` gives a dataset or None."""
    train = checked("train", load("train"))
    splits = Splits(train, notes=notes_of(train))
    if holdout.val_fraction or holdout.folds:
        kept, held_out = holdout.carve(train)
        splits.train, splits.val = Subset(train, kept), Subset(train, held_out)  # type: ignore[arg-type]
        how = (
            "stratified by class"
            if targets_of(train) is not None
            else "at random: it has no class for each record"
        )
        splits.notes.append(f"Validation is {len(held_out):,} records of dataset.train ({how}).")
    elif (val := load("val")) is not None:
        splits.val = checked("val", val)
    elif (test := load("test")) is not None:
        splits.val, splits.validates_on_test = checked("test", test), True
        splits.notes.append(
            "Validation uses the test split. To keep it unseen, set dataset.val_fraction=0.1."
        )
    else:
        splits.notes.append(_NO_VALIDATION)
    splits.notes += notes_of(splits.val)
    return splits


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


def check_same_classes(key: str, dataset: Any, trained_on: list[str] | None) -> None:
    if trained_on and (classes_of(dataset) or trained_on) != trained_on:
        raise UserError(
            f"{key}'s classes are not those that the run was trained on, so its labels would mean "
            "other things.\nPoint dataset.root, or the set's own root, at data with those classes."
        )


def notes_of(dataset: Any) -> list[str]:
    return list(dataset.plan_notes) if hasattr(dataset, "plan_notes") else []
