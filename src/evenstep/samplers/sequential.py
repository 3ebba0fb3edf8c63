"""`sampler=sequential`: no shuffling."""

from evenstep.rng import Ints
from evenstep.samplers.base import Sampler
from evenstep.samplers.coverage import never_reached


class Sequential(Sampler):
    """Reads the dataset in index order, and starts over at the end.

    Args:
        dataset_size: The number of records in the training set.
    """

    def __init__(self, dataset_size: int) -> None:
        self.dataset_size = dataset_size

    def records_at(self, positions: Ints) -> Ints:
        return positions % self.dataset_size

    def warnings(self, positions: int) -> list[str]:
        return never_reached(self.dataset_size - positions, self.dataset_size, exact=True)
