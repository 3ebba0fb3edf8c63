"""A mixture's stages, and batches by length."""

import numpy as np
import pytest

from evenstep.clock import Schedule
from evenstep.samplers import ByLength, Mixture, Shuffle
from evenstep.samplers.mixture import MixtureStage


def test_shares_change_by_stages_and_each_part_is_still_walked():
    plan = Schedule("by_batches", "100batches").resolve(10, None)
    stages = [MixtureStage("103records", [3, 1]), MixtureStage("30batches", {"a": 0, "b": 1})]
    sampler = Mixture({"a": 17, "b": 11}, 0, [1, 1], stages, plan)
    records = sampler.records_at(np.arange(1000))
    is_a = records < 17
    assert (is_a[:100].sum(), is_a[103:300].sum(), is_a[300:].sum()) == (75, 0, 350)
    for own, size in ((records[is_a], 17), (records[~is_a], 11)):
        passes = own[: len(own) // size * size].reshape(-1, size)
        assert all(len(set(each)) == size for each in passes)
    assert sampler.passes(1000)["a"] == is_a.sum() / 17
    assert sampler.records_at(np.array([999, 5, 200])).tolist() == records[[999, 5, 200]].tolist()


@pytest.mark.parametrize("rule", ["carry", "short"])
def test_by_length_reads_every_record_once_a_pass_with_little_padding(rule):
    lengths = np.random.default_rng(0).integers(1, 200, 1003)
    plan = Schedule("by_dataset", "3epochs", last_batch=rule).resolve(8, 1003)
    sampler = ByLength(lengths, 0, plan, window=20)
    records = sampler.records_at(np.arange(plan.end_position))
    passes = records[:3009].reshape(3, -1)
    assert (np.sort(passes) == np.arange(1003)).all() and (passes[0] != passes[1]).mean() > 0.9

    def padding(order):
        batches = [lengths[order[plan.ruler.positions(step)]] for step in plan.steps()]
        return sum((each.max() - each).sum() for each in batches)

    assert padding(records) < 0.1 * padding(Shuffle(1003, 0).records_at(np.arange(len(records))))
    assert sampler.records_at(np.array([2000, 3])).tolist() == records[[2000, 3]].tolist()
