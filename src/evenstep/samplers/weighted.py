"""Weighted random sampling. `evenstep.sources.weights` reads the weights from the config."""

import numpy as np

from evenstep.errors import UserError
from evenstep.rng import Ints, derive, root_key, uniform
from evenstep.samplers.base import Sampler
from evenstep.samplers.coverage import never_reached, repeated


def draw(cumulative: np.ndarray, key: int, positions: Ints) -> Ints:
    """Draws an index for each position, in proportion to the weights summed in `cumulative`."""
    thresholds = uniform(derive(key, positions)) * cumulative[-1]
    # Rounding can give exactly the total. Clamp it, so that it picks the last nonzero weight.
    return np.searchsorted(
        cumulative, np.minimum(thresholds, np.nextafter(cumulative[-1], 0)), "right"
    )


class Weighted(Sampler):
    """Draws records independently and with replacement, like torch's WeightedRandomSampler.

    Args:
        weights: The relative weight of each record: finite, zero or above, and not all zero.
        seed: The run's seed.
    """

    def __init__(self, weights: np.ndarray, seed: int) -> None:
        weights = np.asarray(weights, dtype=np.float64)
        if len(wrong := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
            raise UserError(
                f"sampler.weights has {weights[wrong[0]]} for record {wrong[0]}, but a weight "
                "must be a finite number, zero or above."
            )
        if not weights.any():
            raise UserError("sampler.weights are all zero. At least one must be above zero.")
        self.cumulative = np.cumsum(weights / weights.max())
        self.key = root_key(seed, "weighted")

    def records_at(self, positions: Ints) -> Ints:
        return draw(self.cumulative, self.key, positions)

    def warnings(self, positions: int) -> list[str]:
        visits = np.diff(self.cumulative, prepend=0) * (positions / self.cumulative[-1])
        most, size = int(visits.argmax()), len(visits)
        found = never_reached(float(np.exp(-visits).sum()), size)
        if size > 1 and np.ptp(visits) < 1e-6 * visits[most]:
            found.append("All weights are equal. Set sampler.weights or sampler.class_weights.")
        return found + repeated(f"Record {most}", visits[most], positions / size)
