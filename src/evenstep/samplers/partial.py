"""`sampler=partial`: a new random subset each epoch."""

import numpy as np

from evenstep.errors import UserError, require_at_least
from evenstep.rng import Ints, derive, root_key
from evenstep.samplers.base import Sampler
from evenstep.samplers.coverage import never_reached
from evenstep.samplers.permutation import permute


class Partial(Sampler):
    """Draws one random subset of `size` records after another, each without replacement.

    A subset larger than the dataset consists of full passes, followed by part of a pass.

    Args:
        dataset_size: The number of records in the training set.
        seed: The run's seed.
        records_per_epoch: The length of an epoch, or None if the schedule has no epochs.
        size: The number of records in a subset, over all ranks. None uses `records_per_epoch`.
    """

    def __init__(
        self, dataset_size: int, seed: int, records_per_epoch: int | None, size: int | None = None
    ) -> None:
        size = records_per_epoch if size is None else size
        if size is None:
            raise UserError(
                "sampler=partial draws a subset each epoch, but schedule=by_batches has no "
                "epochs.\nGive the subset's size in records: sampler.size=1000."
            )
        require_at_least("sampler.size", size, 1)
        self.dataset_size = dataset_size
        self.size = size
        self.key = root_key(seed, "partial")

    def records_at(self, positions: Ints) -> Ints:
        subsets, within_subset = np.divmod(positions, self.size)
        passes, offsets = np.divmod(within_subset, self.dataset_size)
        return permute(offsets, self.dataset_size, derive(derive(self.key, subsets), passes))

    def warnings(self, positions: int) -> list[str]:
        subsets, rest = divmod(positions, self.size)
        left_out = max(1 - self.size / self.dataset_size, 0) ** subsets
        return never_reached(left_out * max(self.dataset_size - rest, 0), self.dataset_size)
