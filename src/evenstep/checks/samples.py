"""A few records of a split, from which the checks make batches of any size."""

import copy
import itertools
import pickle
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from evenstep.config.factory import Factory
from evenstep.loaders import Feed
from evenstep.loaders.workers import Workers, default_workers
from evenstep.rng import seed_globals
from evenstep.samplers.stream import MicroBatch
from evenstep.sources.arrays import ArrayDataset
from evenstep.sources.image_files import ImageFiles
from evenstep.sources.kinds import is_iterable
from evenstep.sources.text.token_rows import TokenRows


@dataclass(frozen=True)
class Sample:
    feed: Feed
    records: list[int]
    items: list[Any] | None  # None if the dataset is one of ours, which is read as needed
    read_again: Sequence[list[Any]] = ()

    def batch(self, slots: Sequence[int], start: int = 0) -> Any:
        """These of its records, as the task gets them at the positions from `start`."""
        micro_batch = self.micro_batch(slots, start)
        return self.feed.deliver(self.collated(micro_batch, slots), micro_batch)[1]

    def small_batch(self) -> Any:
        """A few of its records, and no more than a micro-batch may have."""
        return self.batch([n % len(self.records) for n in range(min(self.feed.largest_batch, 4))])

    def micro_batch(self, slots: Sequence[int], start: int = 0) -> MicroBatch:
        records = np.array(self.records)[list(slots)]
        return MicroBatch(range(start, start + len(records)), records, start)

    def collated(self, micro_batch: MicroBatch, slots: Sequence[int]) -> Any:
        if (items := self.items) is None:
            return self.feed.read(micro_batch)
        in_order = iter(slots)
        return self.feed.read(micro_batch, lambda _: copy.deepcopy(items[next(in_order)]))


def read_sample(factory: Factory, split: str, feed: Feed, records: Sequence[int]) -> Sample:
    """Of an iterable, it takes as many of the first items."""
    if feed.is_plain(ArrayDataset, ImageFiles, TokenRows):
        return Sample(feed, list(records), None)
    if is_iterable(feed.dataset):
        first, second = (first_items(factory, split, feed.dataset, len(records)) for _ in range(2))
        return Sample(feed, list(range(len(first))), first, [second])
    first, *others = read_items(factory, feed.dataset, records, times=3)
    return Sample(feed, list(records)[: len(first)], first, others)


def first_items(factory: Factory, split: str, dataset: Any, count: int) -> list[Any]:
    """From a copy, since an iterable may remember how far it has been read."""
    try:
        dataset = copy.deepcopy(dataset)
    except Exception:  # pickling fails in many ways
        dataset = factory.dataset(split)
    seed_globals(0, "sample", 0)
    return list(itertools.islice(dataset, count))


def read_items(
    factory: Factory, dataset: Any, records: Sequence[int], times: int
) -> list[list[Any]]:
    """In workers if training has some: what a dataset opens on first use may not survive a fork."""
    workers = factory.settings.loader.get("workers")
    workers = default_workers(factory.local_ranks) if workers is None else workers
    feed = Feed(dataset, collate=_sendable if workers else _copied)
    micro_batch = MicroBatch(range(len(records)), np.array(records), 0)
    factory.loaders.append(loader := Workers(feed, workers=min(workers, 2), prefetch=1))
    with closing(loader):
        return [items for _, items in loader.batches([micro_batch] * times)]


def spread_over(size: int, count: int) -> list[int]:
    return np.unique(np.linspace(0, size - 1, count).astype(np.int64)).tolist()


def _copied(items: list[Any]) -> list[Any]:
    return copy.deepcopy(_sendable(items))


def _sendable(items: list[Any]) -> list[Any]:
    """Nothing, if they are objects that only the user's collate can make a batch of."""
    try:
        pickle.dumps(items)
    except Exception:
        return []
    return items
