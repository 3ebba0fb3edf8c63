"""A pseudo-random permutation of range(size), computed per element and never stored."""

import math

import numpy as np

from evenstep.rng import Ints, Keys, derive

# Four rounds would do for large sizes. Small sizes need this many to shuffle uniformly.
_ROUNDS = 12


def permute(offsets: Ints, size: int | Ints, keys: Keys) -> Ints:
    """Where each offset lands in the permutation of range(size) that its key selects.

    A Feistel network shuffles the cells of a square that covers the range. A cell outside
    the range is shuffled again until it lands inside, which keeps the map one-to-one.
    """
    sizes = np.broadcast_to(size, offsets.shape).astype(np.uint64)
    distinct, which = np.unique(sizes, return_inverse=True)
    sides = np.array([_side(int(each)) for each in distinct], dtype=np.uint64)[which]
    cells = offsets.astype(np.uint64)
    outside = np.arange(len(cells))
    while len(outside):
        cells[outside] = _feistel(cells[outside], sides[outside], keys[outside])
        outside = outside[cells[outside] >= sizes[outside]]
    return cells.astype(np.int64)


def _side(size: int) -> int:
    # A square with an odd side would give only even permutations.
    side = math.isqrt(size - 1) + 1
    return max(side + side % 2, 4)


def _feistel(cells: Keys, sides: Keys, keys: Keys) -> Keys:
    row, column = np.divmod(cells, sides)
    for round_number in range(_ROUNDS):
        shift = derive(keys, column * np.uint64(_ROUNDS) + np.uint64(round_number)) >> np.uint64(1)
        row, column = column, (row + shift) % sides
    return row * sides + column
