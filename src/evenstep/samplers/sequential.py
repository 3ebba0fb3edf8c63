from evenstep.keys import Ints
from evenstep.samplers.coverage import never_reached


class Sequential:
    """Walks the dataset in its own order, pass after pass."""

    def __init__(self, dataset_size: int) -> None:
        self.dataset_size = dataset_size

    def records_at(self, positions: Ints) -> Ints:
        return positions % self.dataset_size

    def warnings(self, positions: int) -> list[str]:
        return never_reached(self.dataset_size - positions, self.dataset_size, exact=True)
