"""Decides what a run trains on, validates on and is tested on."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from evenstep.errors import UserError
from evenstep.refusals import refuse
from evenstep.rng import Keys
from evenstep.sources.advice import listed
from evenstep.sources.holdout import NO_MARKS, Carved, Holdout, carve
from evenstep.sources.image_files import ImageFiles
from evenstep.sources.kinds import checked, is_iterable, notes_of, unwrapped
from evenstep.sources.labels import classes_of

_BESIDE_A_TEST_SPLIT = 0.1


@dataclass
class Splits:
    train: Any
    val: Any = None
    carved: Carved | None = None  # if `val` was held out of the training set
    notes: list[str] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)  # more validation sets, by name

    @property
    def validated(self) -> dict[str, Any]:
        """By what their metrics' names start with."""
        main = {} if self.val is None else {"val": self.val}
        return main | {f"val/{name}": each for name, each in self.extra.items()}


def choose_splits(
    load: Callable[[str], Any], holdout: Holdout, extra: list[str], trained_on: Keys = NO_MARKS
) -> Splits:
    """The test split is never validated on.

    Args:
        load: Gives the dataset of a split, or None.
        holdout: The config's keys.
        extra: The names under `dataset.extra_val`.
        trained_on: The marks of the records that the weights have seen, as in a fork.
    """
    train = checked("train", load("train"))
    splits = Splits(train, notes=notes_of(train))
    is_asked_for = bool(holdout.val_fraction or holdout.folds)
    if (val := load("val")) is not None:
        if is_asked_for:
            raise UserError(
                f"dataset.{holdout.key} would hold out a validation set, but the data has its "
                "own.\nLeave that key out or, to ignore the data's own, add dataset.val=null"
            )
        splits.val = checked_against(train, "val", val)
        splits.notes += notes_of(val)
    else:
        if holdout.val_fraction is None and not is_asked_for:
            holdout = replace(holdout, val_fraction=_default_fraction(train, holdout, load))
        if holdout.val_fraction or holdout.folds:
            carved = carve(train, holdout, trained_on)
            splits = Splits(carved.train, carved.val, carved, splits.notes)
            splits.notes.append(
                f"Validation is {len(carved.val):,} records held out of dataset.train "
                f"({', '.join(carved.how) or 'at random'})."
            )
    for name in extra:
        if name == "ema":
            raise UserError("dataset.extra_val.ema would share its metrics' names. Rename it.")
        splits.extra[name] = checked_against(train, f"extra_val.{name}", load(f"extra_val.{name}"))
        splits.notes += notes_of(splits.extra[name])
    if not splits.validated:
        fix = "dataset.val names" if is_iterable(train) else "dataset.val_fraction=0.1 holds out"
        splits.notes.append(f"There is no validation data, so no best.pt. {fix} some.")
    return splits


def checked_against(train: Any, split: str, dataset: Any) -> Any:
    """Refuses a split that has other classes than the training set, or some of its files."""
    checked(split, dataset)
    check_same_classes(f"dataset.{split}", dataset, classes_of(train))
    if (own := _paths(dataset)) and (shared := own & _paths(train)):
        refuse(
            "splits",
            f"{len(shared):,} file(s) are in both dataset.train and dataset.{split}, such as "
            f"{min(shared)}.\nList each under one split.",
        )
    return dataset


def check_same_classes(key: str, dataset: Any, trained_on: list[str] | None) -> None:
    if trained_on and (own := classes_of(dataset) or trained_on) != trained_on:
        refuse(
            "classes",
            f"{key}'s classes are {listed(own, 6)}, and those of the training set are "
            f"{listed(trained_on, 6)}. So its labels would mean other things.\nGive it the same "
            "classes in the same order. dataset=image_folder does that for class folders.",
        )


def _default_fraction(train: Any, holdout: Holdout, load: Callable[[str], Any]) -> float:
    if is_iterable(train) or len(train) < 2:
        return 0
    if (fraction := holdout.default_val_fraction) is None:
        fraction = 0 if load("test") is None else _BESIDE_A_TEST_SPLIT
    return fraction and max(fraction, 1 / len(train))


def _paths(dataset: Any) -> set[str]:
    whole, subset = unwrapped(dataset)
    if not isinstance(whole, ImageFiles):
        return set()
    records = range(len(whole)) if subset is None else subset
    return {os.path.normpath(whole.name_of(record)) for record in records}
