"""The order that a seed gives is a stored format. A failure here is a broken promise."""

import numpy as np
import pytest

from evenstep.augment import CropFlip, Place, ResizedCrop
from evenstep.samplers import PK, Balanced, Mixture, Partial, Sequential, Shuffle, Triplet, Weighted
from evenstep.sources.iterables import Lanes
from evenstep.sources.splits import Holdout

TARGETS = np.array([0] * 10 + [1] * 6 + [2] * 4)
POSITIONS = np.array([*range(8), 20, 21, 10**12, 10**12 + 1])
ORDERS = {
    "shuffle": (Shuffle(20, 0), [18, 0, 19, 5, 13, 3, 16, 11, 0, 4, 11, 2]),
    "shuffle, another seed": (Shuffle(20, 1), [7, 17, 13, 1, 19, 16, 11, 15, 1, 2, 19, 14]),
    "shuffle, large": (
        Shuffle(10**9, 0),
        [
            265481217,
            741894799,
            431779207,
            455418422,
            728087462,
            335067598,
            116876097,
            506595736,
            688811502,
            834205352,
            417906819,
            44025347,
        ],
    ),
    "sequential": (Sequential(20), [0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 0, 1]),
    "partial": (Partial(20, 0, 5), [10, 13, 14, 5, 6, 13, 19, 14, 14, 2, 8, 17]),
    "weighted": (Weighted(np.arange(20), 0), [16, 11, 1, 16, 14, 7, 6, 18, 6, 4, 12, 14]),
    "balanced": (Balanced(TARGETS, 0, 0.5), [7, 3, 11, 14, 12, 10, 18, 13, 14, 10, 13, 10]),
    "pk": (PK(TARGETS, 0, 4, 2), [18, 19, 13, 10, 14, 10, 5, 8, 13, 11, 11, 14]),
    "triplet": (Triplet(TARGETS, 0), [9, 2, 14, 6, 2, 10, 2, 7, 1, 7, 19, 6]),
    "mixture": (Mixture({"a": 15, "b": 5}, 0, [2, 1]), [12, 18, 2, 4, 19, 13, 1, 17, 6, 3, 17, 9]),
}


@pytest.mark.parametrize("name", ORDERS)
def test_a_seed_gives_the_order_that_it_always_has(name):
    sampler, order = ORDERS[name]
    assert sampler.records_at(POSITIONS).tolist() == order


def test_a_seed_gives_the_crops_that_it_always_has():
    assert CropFlip().moves(Place(0, range(3), 0, True)).tolist() == [
        [2, -1, 0],
        [4, 2, 1],
        [4, -1, 0],
    ]
    assert list(ResizedCrop().window(375, 500, Place(0, range(7, 8), 0, True))) == [
        28,
        170,
        150,
        158,
        True,
    ]


def test_an_iterable_is_shuffled_as_it_always_has_been():
    assert Lanes([], 0, 8).order(8, "buffer", 1, 2) == [1, 0, 7, 4, 6, 2, 3, 5]


def test_the_validation_split_is_what_it_always_has_been():
    assert Holdout(val_fraction=0.25).carve(range(20))[1].tolist() == [11, 13, 14, 15, 17]
