"""`sampler=balanced`: class-balanced sampling."""

from collections.abc import Sequence

import numpy as np

from evenstep.errors import UserError
from evenstep.rng import Ints, below, derive, root_key
from evenstep.samplers.base import Sampler
from evenstep.samplers.classes import Classes
from evenstep.samplers.coverage import by_class
from evenstep.samplers.weighted import draw


class Balanced(Sampler):
    """Draws a class, and then one of its records, with replacement.

    Args:
        targets: The class label of each record.
        seed: The run's seed.
        exponent: 1 makes all classes equally likely, and 0 keeps their natural frequencies.
        classes: The class names, used in warnings.
    """

    def __init__(
        self,
        targets: np.ndarray | None,
        seed: int,
        exponent: float = 1.0,
        classes: Sequence[str] | None = None,
    ) -> None:
        if not 0 <= exponent <= 1:
            raise UserError(
                f"sampler.exponent={exponent}, but it must be from 0 (natural) to 1 (uniform)."
            )
        self.classes = Classes("balanced", targets, classes)
        # Rounded to whole numbers, so that the last bit of `pow` cannot change the order.
        self.weights = np.round(self.classes.sizes ** (1.0 - exponent) * 2**16)
        self.cumulative = np.cumsum(self.weights)
        self.class_key, self.record_key = root_key(seed, "balanced"), root_key(seed, "in class")

    def records_at(self, positions: Ints) -> Ints:
        classes = draw(self.cumulative, self.class_key, positions)
        offsets = below(derive(self.record_key, positions), self.classes.sizes[classes])
        return self.classes.record(classes, offsets)

    def warnings(self, positions: int) -> list[str]:
        return by_class(self.classes, positions * self.weights / self.cumulative[-1])
