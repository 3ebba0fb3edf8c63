"""The records of each class, for the samplers that draw by label."""

from collections.abc import Sequence

import numpy as np

from evenstep.errors import UserError
from evenstep.rng import Ints


class Classes:
    """Record indices grouped by class, in label order. Classes with no records are left out."""

    def __init__(
        self, sampler: str, targets: np.ndarray | None, names: Sequence[str] | None
    ) -> None:
        if targets is None:
            raise UserError(
                f"sampler={sampler} needs each record's class, but dataset.train has no "
                "`targets`.\nGive it a list of one label a record, or use sampler=shuffle."
            )
        self.labels, self.sizes = np.unique(targets, return_counts=True)
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.records = np.argsort(targets, kind="stable")
        self.names = names

    def __len__(self) -> int:
        return len(self.labels)

    def record(self, classes: Ints, offsets: Ints) -> Ints:
        return self.records[self.starts[classes] + offsets]

    def name(self, index: int) -> str:
        label = self.labels[index].item()
        named = self.names is not None and isinstance(label, int) and 0 <= label < len(self.names)
        return self.names[label] if named and self.names else str(label)
