"""`sampler=shuffle`: the default, like a DataLoader with `shuffle=True`."""

import numpy as np

from evenstep.errors import require_at_least
from evenstep.rng import Ints, derive, root_key
from evenstep.samplers.base import Sampler
from evenstep.samplers.coverage import never_reached
from evenstep.samplers.permutation import permute


class Shuffle(Sampler):
    """Reads every record once per pass, and reshuffles for each pass.

    Args:
        dataset_size: The number of records in the training set.
        seed: The run's seed.
        buffer: For an iterable dataset only: how many records are shuffled at a time.
    """

    def __init__(self, dataset_size: int, seed: int, buffer: int = 1000) -> None:
        require_at_least("sampler.buffer", buffer, 1)
        self.dataset_size, self.buffer = dataset_size, buffer
        self.key = root_key(seed, "shuffle")

    def records_at(self, positions: Ints) -> Ints:
        passes, offsets = np.divmod(positions, self.dataset_size)
        return permute(offsets, self.dataset_size, derive(self.key, passes))

    def warnings(self, positions: int) -> list[str]:
        return never_reached(self.dataset_size - positions, self.dataset_size, exact=True)
