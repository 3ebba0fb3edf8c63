import numpy as np

from evenstep.keys import Ints, derive, root_key
from evenstep.samplers.permutation import permute


class Shuffle:
    """Walks the dataset pass after pass, each pass in a fresh order."""

    def __init__(self, dataset_size: int, seed: int) -> None:
        self.dataset_size = dataset_size
        self.key = root_key(seed, "shuffle")

    def records_at(self, positions: Ints) -> Ints:
        passes, offsets = np.divmod(positions, self.dataset_size)
        return permute(offsets, self.dataset_size, derive(self.key, passes))
