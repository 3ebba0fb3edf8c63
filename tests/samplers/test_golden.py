"""The order that a seed gives is a stored format. A failure here is a broken promise."""

import itertools

import numpy as np
import pytest

from evenstep.augment import CropFlip, Place, ResizedCrop
from evenstep.clock import Schedule
from evenstep.samplers import (
    PK,
    Balanced,
    ByLength,
    Mixture,
    Partial,
    Sequential,
    Shuffle,
    Triplet,
    Weighted,
)
from evenstep.samplers.mixture import MixtureStage
from evenstep.sources.holdout import Holdout, carve
from evenstep.sources.iterables import ShardGroups
from evenstep.sources.lanes import START, LaneReader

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
    assert ShardGroups([], 0, 8).order(8, "buffer", 1, 2) == [1, 0, 7, 4, 6, 2, 3, 5]


def test_the_validation_split_is_what_it_always_has_been():
    by_index = carve(range(20), Holdout(val_fraction=0.25, split_by="index"))
    assert list(by_index.val) == [11, 13, 14, 15, 17]
    assert list(carve(range(20), Holdout(val_fraction=0.25)).val) == [3, 5, 10, 14, 16]


class Numbered:
    def __init__(self, shards):
        self.shards, self.num_shards = shards, len(shards)

    def shard(self, num_shards, index):
        return Numbered(self.shards[index::num_shards])

    def __iter__(self):
        return (10 * shard + n for shard in self.shards for n in range(3))


def orders_of_text():
    plan = Schedule("by_batches", "9batches").resolve(3, None)
    stages = [MixtureStage("5records", [1, 3])]
    shards = LaneReader(Numbered(range(5)), 0, 8, 2)
    return {
        "stages": Mixture({"a": 15, "b": 5}, 0, [2, 1], stages, plan)
        .records_at(POSITIONS)
        .tolist(),
        "by_length": ByLength(np.arange(20) % 7, 0, plan, 2).records_at(POSITIONS).tolist(),
        "lanes": [item for item, _ in itertools.islice(shards.records(1, START), 12)],
    }


def test_stages_lengths_and_lanes_give_the_orders_that_they_always_have():
    assert orders_of_text() == {
        "stages": [18, 12, 19, 17, 15, 2, 16, 4, 0, 15, 14, 3],
        "by_length": [16, 19, 6, 0, 1, 8, 18, 11, 11, 7, 8, 3],
        "lanes": [11, 12, 10, 20, 21, 22, 20, 10, 21, 22, 12, 11],
    }
