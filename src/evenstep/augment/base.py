from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenstep.keys import derive, root_key, uniform

_BLOCK = 2048  # drawing for so many positions costs little more than drawing for one


@dataclass(frozen=True, slots=True)
class Place:
    """Where in the stream the records being augmented stand."""

    seed: int
    positions: range
    batch_start: int  # the first position of the whole step, over all ranks
    training: bool

    def uniform(self, purpose: str, count: int) -> NDArray[np.float64]:
        """`count` numbers in [0, 1) for each record, whatever batch it is loaded in."""
        return by_position(draws, self.positions, self.seed, purpose, count)


def draws(positions: range, seed: int, purpose: str, count: int) -> NDArray[np.float64]:
    keys = derive(root_key(seed, purpose), np.arange(positions.start, positions.stop))
    return uniform(derive(keys[:, None], np.arange(count)))


def by_position(rows_at: Callable[..., Any], positions: range, *arguments: Any) -> NDArray[Any]:
    """Calls a pure function that has a row for each position, for a block of them at a time."""
    block, first = divmod(positions.start, _BLOCK)
    if (end := first + len(positions)) > _BLOCK:
        return rows_at(positions, *arguments)
    return _block(rows_at, block, *arguments)[first:end].copy()


@lru_cache(maxsize=8)
def _block(rows_at: Callable[..., Any], block: int, *arguments: Any) -> NDArray[Any]:
    return rows_at(range(block * _BLOCK, (block + 1) * _BLOCK), *arguments)


class Augment:
    """Two stages, both of which leave the data alone until they are overridden."""

    # False promises that `record` does nothing to a tensor, so that a loader may skip it.
    per_record = False
    # True asks the built-in datasets for uint8 images, which are a quarter of the size to move.
    scales_images = False
    # True makes the plan warn when the micro-batches depend on the number of ranks.
    mixes_records = False

    def record(self, item: Any, place: Place) -> Any:
        """One item, in a worker, before collation. The global generators are keyed for it."""
        return item

    def batch(self, batch: Any, place: Place) -> Any:
        """One collated micro-batch, on the training device."""
        return batch
