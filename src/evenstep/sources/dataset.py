"""What evenstep reads from a dataset, besides its records."""

from collections.abc import Sequence
from typing import Any, Protocol

from evenstep.interfaces import declared


class Dataset(Protocol):
    """Every attribute is optional. One with a value for each record is an array or a list."""

    targets: Any = None  # each record's label
    classes: Any = None  # the labels' names
    groups: Any = None  # each record's group, which a holdout keeps on one side
    weights: Any = None  # each record's weight, for `sampler=weighted`
    lengths: Any = None  # each record's length, for `sampler=by_length`
    tokens_per_record: int | None = None
    overlapping_records: int = 0  # how many neighbours share data with a record
    content_id: str | None = None  # a version or a hash, in place of a sample of the records
    content_keys: Any = None  # by which copies of a record are known
    num_shards: int | None = None  # of an iterable that has `shard(num_shards, index)`
    plan_notes: Sequence[str] = ()


def about(dataset: object) -> Dataset:
    """The dataset, with a default for each attribute that it lacks."""
    return declared(dataset, Dataset)
