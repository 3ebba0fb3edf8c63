"""`dataset.token_budget`: items of about one length are grouped into buckets, once and for all.

A bucket is then a record, and a micro-batch. So a step holds the same items on any number of ranks.
"""

from typing import Any

import numpy as np

from evenstep.errors import UserError, require_at_least
from evenstep.rng import Ints, derive, root_key
from evenstep.sources.kinds import is_iterable, unwrapped
from evenstep.sources.labels import classes_of
from evenstep.sources.parts import lengths_of, parts_of


class Bucket(list[Any]):
    """Items that are augmented one by one, and collated together."""


class Buckets:
    """Padded to its longest item, none has more than `budget` tokens."""

    def __init__(self, dataset: Any, budget: int) -> None:
        require_at_least("dataset.token_budget", budget, 1)
        lengths = None if is_iterable(dataset) else lengths_of(dataset)
        if lengths is None or np.shape(lengths) != (len(dataset),):
            raise UserError(
                "dataset.token_budget needs a map-style dataset with `lengths`, one for each item."
                "\nRows of dataset=tokens have one length already: set dataset.context."
            )
        if len(parts_of(dataset)) > 1:
            raise UserError("dataset.token_budget would mix the dataset's parts. Remove it.")
        self.longest = max(int(lengths.max()), 1)
        if self.longest > budget:
            subset, item = unwrapped(dataset)[1], int(lengths.argmax())
            item = item if subset is None else subset[item]
            raise UserError(
                f"dataset.token_budget={budget}, but item {item} alone has a length of "
                f"{self.longest:,}.\nRaise it to that, or cut the items."
            )
        self.dataset, self.classes = dataset, classes_of(dataset)
        # Ties are shuffled, since a file is often sorted by label or by source.
        ties = derive(root_key(0, "buckets"), np.arange(len(lengths)))
        self._order = np.lexsort((ties, -lengths.astype(np.int64)))
        bounds, padded = [0], 0
        while bounds[-1] < len(lengths):
            longest = max(int(lengths[self._order[bounds[-1]]]), 1)
            bounds.append(min(bounds[-1] + budget // longest, len(lengths)))
            padded += longest * (bounds[-1] - bounds[-2])
        self._bounds = np.array(bounds)
        self.lengths = lengths[self._order[self._bounds[:-1]]]  # of each one's longest item
        self.tokens_per_record = round(int(lengths.sum()) / len(self))
        self.plan_notes = [
            f"A record is a bucket of up to {budget:,} tokens. {len(lengths):,} items fill "
            f"{len(self):,}, with {1 - lengths.sum() / padded:.0%} padding."
        ]

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, record: int) -> Bucket:
        return Bucket(self.dataset[item] for item in self.items_of(record).tolist())

    def items_of(self, record: int) -> Ints:
        return self._order[self._bounds[record] : self._bounds[record + 1]]


def without_buckets(dataset: Any) -> Any:
    return dataset.dataset if isinstance(dataset, Buckets) else dataset
