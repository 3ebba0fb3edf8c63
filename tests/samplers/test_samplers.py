import itertools
import random
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from evenstep import UserError
from evenstep.clock import Schedule
from evenstep.samplers import PK, Balanced, Mixture, Partial, Shuffle, Triplet, Weighted
from evenstep.samplers.slicing import Slicing
from evenstep.samplers.stream import Stream

TARGETS = np.repeat([0, 1, 2, 3], [40, 15, 4, 1])


def first(sampler, count):
    return sampler.records_at(np.arange(count))


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 100, 4097])
def test_each_pass_holds_every_record_once(size):
    for walk in first(Shuffle(size, 0), 3 * size).reshape(3, size):
        assert sorted(walk) == list(range(size))


def test_no_two_passes_or_seeds_share_an_order():
    passes = [tuple(p) for seed in range(3) for p in first(Shuffle(30, seed), 120).reshape(4, 30)]
    assert len(set(passes)) == 12


def chi_squared_is_plausible(counts):
    counts = np.asarray(counts, dtype=float).ravel()
    statistic, freedom = ((counts - counts.mean()) ** 2 / counts.mean()).sum(), len(counts) - 1
    return abs(statistic - freedom) < 4 * (2 * freedom) ** 0.5


def test_all_120_orders_of_5_records_are_equally_likely():
    counts = Counter(map(tuple, first(Shuffle(5, 0), 5 * 36_000).reshape(-1, 5).tolist()))
    assert len(counts) == 120 and chi_squared_is_plausible(list(counts.values()))


def test_any_record_is_equally_likely_at_any_place_and_after_any_other():
    passes = first(Shuffle(37, 0), 37 * 5000).reshape(-1, 37)
    assert chi_squared_is_plausible(np.bincount((passes * 37 + np.arange(37)).ravel()))
    pairs = np.bincount((passes[:, :-1] * 37 + passes[:, 1:]).ravel(), minlength=37 * 37)
    assert chi_squared_is_plausible(pairs.reshape(37, 37)[~np.eye(37, dtype=bool)])


def test_a_billion_records_need_no_table():
    tracemalloc.start()
    records = first(Shuffle(10**9, 0), 8192)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6 and len(set(records)) == 8192
    assert chi_squared_is_plausible(np.bincount(records // 10**7))


@pytest.mark.parametrize("seed", range(40))
def test_the_ranks_together_read_the_stream_whatever_the_slicing_and_the_start(seed):
    draws = random.Random(seed)
    ranks, batch, epoch = draws.randint(1, 5), draws.randint(5, 20), draws.randint(20, 70)
    rule = draws.choice(["carry", "short", "drop"])
    plan = Schedule("by_records", "3epochs", last_batch=rule, records_per_epoch=epoch).resolve(
        batch, None
    )
    sampler = draws.choice([Shuffle(60, seed), Partial(60, seed, epoch), Balanced(TARGETS, seed)])
    slicing, start = (
        Slicing(ranks, draws.choice([None, 1, 3, 7])),
        draws.randrange(plan.total_steps),
    )
    read = [
        pair
        for rank in range(ranks)
        for micro_batch in Stream(plan, sampler, slicing, rank).micro_batches(start)
        for pair in zip(micro_batch.positions, micro_batch.records, strict=True)
    ]
    whole = first(sampler, plan.end_position)
    due = itertools.chain(*map(plan.ruler.positions, plan.steps(start)))
    assert sorted(read) == [(position, whole[position]) for position in due]


def test_partial_draws_a_fresh_subset_each_epoch_with_no_record_twice():
    subsets = [frozenset(each) for each in first(Partial(100, 0, 25), 100).reshape(4, 25)]
    assert {len(subset) for subset in subsets} == {25} and len(set(subsets)) == 4
    assert Counter(Counter(first(Partial(10, 0, 25), 25)).values()) == {2: 5, 3: 5}


def test_weights_work_past_2_to_the_24_records():
    weights = np.zeros(2**24 + 10, np.float32)
    weights[[3, -1]] = 9, 1
    counts = Counter(first(Weighted(weights, 0), 20_000).tolist())
    assert counts.keys() == {3, 2**24 + 9} and counts[3] == pytest.approx(18_000, abs=200)


@pytest.mark.parametrize("weights", [[1, -1], [1, np.nan], [1, np.inf], [0, 0]])
def test_weights_that_cannot_be_drawn_from_are_refused_by_name(weights):
    with pytest.raises(UserError, match=r"sampler\.weights"):
        Weighted(np.array(weights), 0)


@pytest.mark.parametrize("exponent", [0, 0.5, 1])
def test_balanced_goes_from_natural_to_uniform(exponent):
    shares = np.bincount(TARGETS[first(Balanced(TARGETS, 0, exponent), 40_000)]) / 40_000
    expected = np.bincount(TARGETS) ** (1 - exponent)
    assert shares == pytest.approx(expected / expected.sum(), abs=0.01)


def test_pk_gives_p_labels_of_k_records_and_a_small_class_repeats_all_of_its_own():
    for batch in first(PK(TARGETS, 0, 18, 6), 18 * 50).reshape(50, 3, 6):
        assert len({TARGETS[group[0]] for group in batch}) == 3
        for group in batch:
            (label,) = set(TARGETS[group])
            assert len(set(group)) == min(6, np.count_nonzero(label == TARGETS))


def test_a_triplet_is_an_anchor_another_of_its_class_and_an_outsider():
    anchors, positives, negatives = first(Triplet(TARGETS, 0), 3 * 59).reshape(-1, 3).T
    assert sorted(anchors) == list(range(59)) and (anchors != positives).all()
    assert (TARGETS[anchors] == TARGETS[positives]).all()
    assert (TARGETS[anchors] != TARGETS[negatives]).all()


def test_a_mixture_keeps_its_shares_and_walks_each_part_without_replacement():
    mixture = Mixture({"big": 30, "small": 5}, 0, {"small": 0.25, "big": 0.75})
    records = first(mixture, 80)
    assert ((records.reshape(-1, 4) >= 30).sum(1) == 1).all()
    assert all(sorted(walk) == list(range(30)) for walk in records[records < 30].reshape(2, 30))
    assert all(sorted(walk) == list(range(30, 35)) for walk in records[records >= 30].reshape(4, 5))
    assert mixture.passes(80) == {"big": 2, "small": 4}
