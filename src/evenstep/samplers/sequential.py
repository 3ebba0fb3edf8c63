from evenstep.keys import Ints


class Sequential:
    """Walks the dataset in its own order, pass after pass."""

    def __init__(self, dataset_size: int) -> None:
        self.dataset_size = dataset_size

    def records_at(self, positions: Ints) -> Ints:
        return positions % self.dataset_size
