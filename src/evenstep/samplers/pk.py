"""`sampler=pk`: P x K batches for metric learning."""

from collections.abc import Sequence

import numpy as np

from evenstep.errors import UserError, require_at_least
from evenstep.rng import Ints, derive, root_key
from evenstep.samplers.base import Sampler
from evenstep.samplers.classes import Classes
from evenstep.samplers.coverage import by_class
from evenstep.samplers.permutation import permute


class PK(Sampler):
    """Each batch has P different labels, with `k` different records of each placed consecutively.

    A class with fewer than `k` records uses all of them, and then repeats them.

    Args:
        targets: The class label of each record.
        seed: The run's seed.
        batch_size: The number of records in a step, over all ranks. P is `batch_size / k`.
        k: The number of records per label.
        classes: The class names, used in warnings.
    """

    def __init__(
        self,
        targets: np.ndarray | None,
        seed: int,
        batch_size: int,
        k: int = 8,
        classes: Sequence[str] | None = None,
    ) -> None:
        require_at_least("sampler.k", k, 1)
        self.classes = Classes("pk", targets, classes)
        if batch_size % k:
            raise UserError(
                f"batch_size={batch_size} would split a group of sampler.k={k} records.\n"
                f"Make it a multiple of {k}, or change sampler.k."
            )
        if batch_size // k > len(self.classes):
            raise UserError(
                f"batch_size={batch_size} with sampler.k={k} needs {batch_size // k} different "
                f"labels a batch, but the data has {len(self.classes)}.\n"
                "Raise sampler.k, or lower batch_size."
            )
        self.group_size, self.pattern_size = k, batch_size
        self.class_key, self.record_key = root_key(seed, "pk"), root_key(seed, "pk records")

    def records_at(self, positions: Ints) -> Ints:
        batches, within_batch = np.divmod(positions, self.pattern_size)
        slots, within_group = np.divmod(within_batch, self.group_size)
        classes = permute(slots, len(self.classes), derive(self.class_key, batches))
        sizes = self.classes.sizes[classes]
        keys = derive(self.record_key, positions // self.group_size)
        return self.classes.record(classes, permute(within_group % sizes, sizes, keys))

    def warnings(self, positions: int) -> list[str]:
        found = by_class(self.classes, np.full(len(self.classes), positions / len(self.classes)))
        if self.pattern_size == self.group_size:
            found.append(
                f"With batch_size={self.pattern_size} and as large a sampler.k, a batch has one "
                "label, and so no negatives."
            )
        if small := int((self.classes.sizes < self.group_size).sum()):
            found.append(
                f"{small} class(es) have fewer than sampler.k={self.group_size} records, and "
                "repeat them to fill a group."
            )
        return found
