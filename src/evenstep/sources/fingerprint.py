"""A fingerprint of the data and its order, so that a resume can detect a change to either."""

from typing import Any

import numpy as np

from evenstep.rng import STREAM_VERSION
from evenstep.samplers.base import Sampler
from evenstep.sources.digest import digest
from evenstep.sources.kinds import is_iterable, length_of
from evenstep.sources.labels import classes_of, targets_of


def fingerprint(dataset: Any, sampler: Sampler) -> dict[str, Any]:
    """The dataset's size, and hashes of its labels and first sampled indices. Loads no record."""
    found: dict[str, Any] = {"version": STREAM_VERSION, "dataset size": length_of(dataset)}
    if not is_iterable(dataset):
        found["labels"] = labels_digest(dataset)
        found["order"] = digest(np.asarray(sampler.records_at(np.arange(1024)), "<i8"))
    if starts := getattr(sampler, "stage_starts", None):  # in %, they move with the run's length
        found["starts of sampler.stages"] = starts
    return found


def labels_digest(dataset: Any) -> str:
    targets = targets_of(dataset)
    if targets is not None and targets.dtype.kind in "iub":
        targets = targets.astype("<i8")
    return digest([targets, classes_of(dataset)])
