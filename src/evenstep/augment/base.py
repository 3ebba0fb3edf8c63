"""The base class of augmentations, and their per-position random numbers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from evenstep.rng import derive, root_key, uniform

_BLOCK = 2048  # drawing for this many positions costs little more than drawing for one


@dataclass(frozen=True, slots=True)
class Place:
    """The stream positions of the records being augmented, and random numbers for them.

    Args:
        seed: The run's seed.
        positions: The position of each record.
        batch_start: The first position of the whole step, over all ranks.
        training: False during validation and testing.
    """

    seed: int
    positions: range
    batch_start: int
    training: bool

    def uniform(self, purpose: str, count: int) -> NDArray[np.float64]:
        """`count` uniform numbers in [0, 1) per record. Each `purpose` gives independent ones."""
        return by_position(draws, self.positions, self.seed, purpose, count)


def draws(positions: range, seed: int, purpose: str, count: int) -> NDArray[np.float64]:
    keys = derive(root_key(seed, purpose), np.arange(positions.start, positions.stop))
    return uniform(derive(keys[:, None], np.arange(count)))


def by_position(rows_at: Callable[..., Any], positions: range, *arguments: Any) -> NDArray[Any]:
    """Returns `rows_at(positions, *arguments)`, computed and cached in blocks of positions.

    `rows_at` must be a pure function that returns one row per position.
    """
    block, first = divmod(positions.start, _BLOCK)
    if (end := first + len(positions)) > _BLOCK:
        return rows_at(positions, *arguments)
    return _block(rows_at, block, *arguments)[first:end].copy()


@lru_cache(maxsize=8)
def _block(rows_at: Callable[..., Any], block: int, *arguments: Any) -> NDArray[Any]:
    return rows_at(range(block * _BLOCK, (block + 1) * _BLOCK), *arguments)


class Augment:
    """The base class of augmentations. Override `record`, `batch` or both: each is a no-op here."""

    # False lets a loader skip `record`. It is True for a class that overrides `record`.
    per_record = False
    # True asks the built-in datasets for uint8 images, a quarter of the bytes of float32.
    scales_images = False
    # True makes the plan warn when the micro-batches depend on the number of ranks.
    mixes_records = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        deciding = next(each for each in cls.__mro__ if {"record", "per_record"} & {*vars(each)})
        if "per_record" not in vars(deciding):
            cls.per_record = True

    def record(self, item: Any, place: Place) -> Any:
        """Augments one item before collation. The global generators are seeded by its position."""
        return item

    def batch(self, batch: Any, place: Place) -> Any:
        """Augments one collated micro-batch, on the training device."""
        return batch

    def describe_batch(self, batch: Any) -> list[str]:
        """Notes for the plan, on one batch as the task gets it."""
        return []

    def denormalize(self, images: torch.Tensor) -> torch.Tensor:
        """Turns the model's NCHW inputs back into images from 0 to 1, for pictures of a batch."""
        return images
