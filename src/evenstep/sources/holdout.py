"""Holds a validation set out of a training set.

Records that are copies of each other, or of one group, form a unit, which is never divided. The
units of each class are ranked by a hash of their names, and spread evenly from 0 to 1. All classes
then stand in one line, of which validation takes a stretch. So the classes keep their shares, and
one more record moves only a few others, at the ends of that stretch.
"""

import copy
import math
from dataclasses import dataclass, field, fields
from typing import Any, Literal

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from evenstep.errors import UserError, require_at_least
from evenstep.refusals import refuse
from evenstep.rng import Ints, Keys, derive, root_key, uniform
from evenstep.sources.dataset import about
from evenstep.sources.fingerprint import labels_digest
from evenstep.sources.kinds import is_iterable
from evenstep.sources.labels import classes_of, targets_of
from evenstep.sources.record_keys import RecordKeys, groups_of, key_of, keys_of, record_keys
from evenstep.sources.text.token_rows import TokenRows

NO_MARKS: Keys = np.zeros(0, np.uint64)


@dataclass(frozen=True, kw_only=True)
class Holdout:
    """The `dataset` keys that hold out a validation set from the training set."""

    val_fraction: float | None = None
    default_val_fraction: float | None = None
    folds: int | None = None
    fold: int = 0
    split_seed: int = 0
    split_by: Literal["name", "index"] = "name"

    def __post_init__(self) -> None:
        for key in ("val_fraction", "default_val_fraction"):
            if not 0 <= (getattr(self, key) or 0) < 1:
                raise UserError(
                    f"dataset.{key}={getattr(self, key)}, but it must be from 0 to below 1."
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


HOLDOUT_KEYS = tuple(key.name for key in fields(Holdout))


@dataclass(frozen=True)
class Carved:
    train: Any
    val: Any
    how: list[str]  # for the plan
    marks: Keys = field(default_factory=NO_MARKS.copy)  # of the training records
    by_index: bool = True  # its records are known only by their indices


def hold_out(dataset: Any, val_fraction: float = 0.1, split_seed: int = 0) -> tuple[Any, Any]:
    """The training and validation sets that a run with these keys makes of a dataset.

    Args:
        dataset: A map-style dataset.
        val_fraction: The share of it to validate on.
        split_seed: Another seed gives another split.
    """
    carved = carve(dataset, Holdout(val_fraction=val_fraction, split_seed=split_seed))
    return carved.train, carved.val


def carve(dataset: Any, holdout: Holdout, trained_on: Keys = NO_MARKS) -> Carved:
    """`trained_on` has the marks of records that the weights have seen. They stay in training."""
    if is_iterable(dataset):
        raise UserError(
            f"dataset.{holdout.key} needs random access, but dataset.train is an iterable.\n"
            "Give dataset.val instead."
        )
    if holdout.split_by == "index":
        return _of_records(dataset, _by_index(dataset, holdout), ["by index"])
    if isinstance(dataset, ConcatDataset) and any(map(_is_running_text, dataset.datasets)):
        return _of_parts(dataset, [carve(part, holdout, trained_on) for part in dataset.datasets])
    if isinstance(dataset, TokenRows) and not dataset.cache.is_one_stretch:
        keys = RecordKeys.of_contents(dataset.document_keys())
        held, how = _by_name(keys, dataset.cache.groups, None, holdout, trained_on)
        train = dataset.select(np.flatnonzero(~held), "train")
        val = dataset.select(np.flatnonzero(held), "val")
        return Carved(train, val, ["whole documents", *how], keys.traces(~held), by_index=False)
    if _is_running_text(dataset):
        return _in_one_stretch(dataset, holdout)

    keys = record_keys(dataset)
    if keys.are_indices:  # the same index in other data is another record
        salt = key_of(f"{len(dataset)} {labels_digest(dataset)}")
        keys = keys._replace(marks=derive(salt, keys.marks), contents=derive(salt, keys.contents))
    held, how = _by_name(keys, groups_of(dataset), _class_keys(dataset), holdout, trained_on)
    carved = _of_records(dataset, held, how)
    return Carved(carved.train, carved.val, how, keys.traces(~held), keys.are_indices)


def _by_name(
    keys: RecordKeys, groups: Keys | None, classes: Keys | None, holdout: Holdout, trained_on: Keys
) -> tuple[np.ndarray, list[str]]:
    """Whether each record is held out, and how that came about."""
    links = [keys.contents, keys.marks, *([] if groups is None else [groups])]
    seed = root_key(holdout.split_seed, "split")
    ranks = derive(seed, keys.names if groups is None else groups)
    # Each unit is ranked as its first record is, and counts toward that record's class.
    order = np.lexsort((derive(seed, keys.names), ranks))
    firsts, units, sizes = np.unique(
        _units([each[order] for each in links]), return_inverse=True, return_counts=True
    )
    own_classes = np.zeros(len(firsts), np.uint64) if classes is None else classes[order[firsts]]
    line = np.argsort(_spread(own_classes, sizes, seed), kind="stable")
    is_held = np.zeros(len(firsts), bool)
    is_held[line[_stretch(sizes[line], holdout)]] = True

    how = [] if classes is None else ["stratified by class"]
    if groups is not None:
        how.append("whole groups")
    if len(np.unique(keys.contents)) < len(order):
        how.append("copies on one side")
    is_seen = np.zeros(len(firsts), bool)
    is_seen[units[keys.are_among(trained_on)[order]]] = True
    seen, total = sizes[is_held & is_seen].sum(), sizes[is_held].sum()
    if 2 * seen > total:
        refuse(
            "trained_on",
            f"dataset.{holdout.key} would validate on {total:,} records, and the weights were "
            f"trained on {seen:,} of them. Either the data has changed much, or val_fraction, "
            "folds, fold or split_seed has.\nPut it back, or give other data as dataset.val, with "
            "dataset.val_fraction=0.",
        )
    elif seen:
        is_held &= ~is_seen
        how.append(f"without {seen:,} that the weights were trained on")
    held = np.empty(len(order), bool)
    held[order] = is_held[units]
    return held, how


def _units(links: list[Keys]) -> Ints:
    """For each record, the first one that any chain of equal keys leads to."""
    units = np.arange(len(links[0]))
    codes = [np.unique(each, return_inverse=True)[1] for each in links]
    while True:
        before = units
        for code in codes:
            least = np.full(len(units), len(units))
            np.minimum.at(least, code, units)
            units = least[code]
        units = units[units]
        if np.array_equal(units, before):
            return units


def _spread(classes: Keys, sizes: Ints, seed: int) -> np.ndarray:
    """Each unit's place from 0 to 1 within its class. The units come in the order of their rank."""
    _, codes = np.unique(classes, return_inverse=True)
    by_class, totals = np.argsort(codes, kind="stable"), np.bincount(codes, sizes)
    before = np.empty(len(sizes))
    before[by_class] = np.cumsum(sizes[by_class]) - sizes[by_class]
    before -= (np.cumsum(totals) - totals)[codes]
    # An offset of its own for each class, so that small classes are not all rounded one way.
    return (before + sizes * uniform(derive(seed, classes))) / totals[codes]


def _stretch(sizes: Ints, holdout: Holdout) -> slice:
    """The units to hold out of a line, as near to the right number of records as they allow."""
    total, count = int(sizes.sum()), len(sizes)
    middles = np.cumsum(sizes) - sizes / 2
    if count < (holdout.folds or 2):
        what = "records" if count == total else "groups or distinct inputs"
        fix = "Lower it." if count > 1 else "Set dataset.val_fraction=0, or give dataset.val."
        raise UserError(f"dataset.{holdout.key} is more than the {count:,} {what} allow. {fix}")
    if holdout.folds is None:
        wanted = _held_out_count(total, holdout)
        return slice(0, int(np.clip(middles.searchsorted(wanted), 1, count - 1)))
    cuts = [0]
    for fold in range(1, holdout.folds):
        nearest = int(middles.searchsorted(total * fold / holdout.folds))
        cuts.append(min(max(nearest, cuts[-1] + 1), count - holdout.folds + fold))
    return slice(*[*cuts, count][holdout.fold : holdout.fold + 2])


def _held_out_count(total: int, holdout: Holdout) -> int:
    count = round(total * (holdout.val_fraction or 0))
    if not 0 < count < total:
        one = math.ceil(100 / total) / 100
        fix = f"Try dataset.val_fraction={one}" if total > 1 else "It needs more data"
        raise UserError(
            f"dataset.{holdout.key} of {total} records leaves "
            f"{'training' if count else 'validation'} empty. {fix}."
        )
    return count


def _class_keys(dataset: Any) -> Keys | None:
    """By the classes' names, so that one more class leaves the others as they were."""
    if (targets := targets_of(dataset)) is None:
        return None
    labels, codes = np.unique(targets, return_inverse=True)
    names = dict(enumerate(classes_of(dataset) or ()))
    return keys_of(names.get(label, str(label)) for label in labels.tolist())[codes]


def _by_index(dataset: Any, holdout: Holdout) -> np.ndarray:
    """Evenly spaced picks from the records, sorted by class. It knows no copies and no groups."""
    keys = derive(root_key(holdout.split_seed, "split"), range(len(dataset)))
    targets = targets_of(dataset)
    order = np.lexsort((keys,) if targets is None else (keys, targets))
    if holdout.folds:
        _stretch(np.ones_like(order), holdout)  # refuses more folds than records
        picks = np.arange(holdout.fold, len(order), holdout.folds)
    else:
        count = _held_out_count(len(order), holdout)
        picks = ((np.arange(count) + 0.5) * len(order) / count).astype(np.int64)
    return np.isin(np.arange(len(order)), order[picks])


def _is_running_text(dataset: Any) -> bool:
    return isinstance(dataset, TokenRows) or bool(about(dataset).overlapping_records)


def _in_one_stretch(dataset: Any, holdout: Holdout) -> Carved:
    """Counted from the end. Records that overlap the stretch are on neither side."""
    count, gap = len(dataset), about(dataset).overlapping_records
    from_end = _stretch(np.ones(count, np.int64), holdout)
    start, stop = count - from_end.stop, count - from_end.start
    kept = np.r_[0 : max(start - gap, 0), stop + gap : count]
    if not len(kept):
        raise UserError(f"dataset.{holdout.key} leaves no record to train on. Lower it.")
    how = ["one stretch of the text"]
    return Carved(Subset(dataset, kept), Subset(dataset, np.arange(start, stop)), how)  # type: ignore[arg-type]


def _of_records(dataset: Any, held: np.ndarray, how: list[str]) -> Carved:
    train, val = (Subset(dataset, np.flatnonzero(side)) for side in (~held, held))  # type: ignore[arg-type]
    return Carved(train, val, how)


def _of_parts(whole: ConcatDataset[Any], parts: list[Carved]) -> Carved:
    def joined(datasets: list[Any]) -> ConcatDataset[Any]:
        side = copy.copy(whole)
        side.datasets, side.cumulative_sizes = datasets, ConcatDataset.cumsum(datasets)
        return side

    return Carved(
        joined([each.train for each in parts]),
        joined([each.val for each in parts]),
        list(dict.fromkeys(how for each in parts for how in each.how)),
        np.concatenate([each.marks for each in parts]),
        any(each.by_index for each in parts),
    )
