"""`sampler=one_batch`: for checking that a model can learn at all."""

from evenstep.rng import Ints
from evenstep.samplers.base import Sampler
from evenstep.samplers.shuffle import Shuffle


class OneBatch(Sampler):
    """Repeats the first batch of `sampler=shuffle` at every step.

    Args:
        dataset_size: The number of records in the training set.
        seed: The run's seed.
        batch_size: The number of records to repeat.
    """

    def __init__(self, dataset_size: int, seed: int, batch_size: int) -> None:
        self.shuffle, self.batch_size = Shuffle(dataset_size, seed), batch_size

    def records_at(self, positions: Ints) -> Ints:
        return self.shuffle.records_at(positions % self.batch_size)

    def notes(self) -> list[str]:
        return [f"Every step trains on the same {self.batch_size:,} records."]
