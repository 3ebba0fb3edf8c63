import itertools
import math
import random
from fractions import Fraction

import pytest

from evenstep import UserError
from evenstep.clock import Constant, Cosine, OneCycle, Schedule, Step


def firing(plan, event):
    return [step for step in plan.steps() if event.fires_at(step)]


@pytest.mark.parametrize(("rule", "steps"), [("carry", 3125), ("short", 3136), ("drop", 3104)])
def test_32_epochs_of_50000_in_batches_of_512(rule, steps):
    plan = Schedule("by_dataset", "32epochs", "1epoch", last_batch=rule).resolve(512, 50_000)
    assert plan.total_steps == steps
    per_epoch = {"carry": 50_000 / 512, "short": 98, "drop": 97}[rule]
    assert firing(plan, plan.validation) == [math.ceil(n * per_epoch) for n in range(1, 33)]


def batches_by_hand(size, epoch, rule):
    if rule == "carry":
        return (range(start, start + size) for start in itertools.count(0, size))
    epochs = (range(start, start + epoch) for start in itertools.count(0, epoch))
    cut = (each[at : at + size] for each in epochs for at in range(0, epoch, size))
    return (batch for batch in cut if rule == "short" or len(batch) == size)


@pytest.mark.parametrize("seed", range(60))
def test_any_plan_agrees_with_counting_records_one_batch_at_a_time(seed):
    draws = random.Random(seed)
    size, rule = draws.randint(1, 9), draws.choice(["carry", "short", "drop"])
    epoch = draws.randint(size if rule == "drop" else 1, 40)
    trained = epoch - epoch % size if rule == "drop" else epoch
    epochs, count = Fraction(draws.randint(1, 40), 4), draws.randint(1, 50)
    durations = f"{float(epochs)}epochs", f"{count}records", f"{count}batches", f"{count}%"
    plan = Schedule("by_records", *durations, rule, epoch).resolve(size, None)

    batches, totals = [], [0]
    for batch in batches_by_hand(size, epoch, rule):
        if totals[-1] >= epochs * trained:
            break
        batches.append(batch)
        totals.append(totals[-1] + len(batch))
    assert [plan.ruler.positions(step) for step in plan.steps()] == batches
    assert [plan.ruler.records_after(step) for step in range(len(totals))] == totals

    last = len(batches)
    by_records = {
        next(s for s, n in enumerate(totals) if n >= m) for m in range(count, totals[-1] + 1, count)
    }
    by_share = {math.ceil(Fraction(share * last, 100)) for share in range(count, 101, count)}
    assert firing(plan, plan.validation) == sorted(by_records | {last})
    assert firing(plan, plan.checkpoint) == sorted({*range(count, last, count), last})
    assert firing(plan, plan.log) == sorted(by_share | {last})
    assert plan.validation.first_steps(4) == firing(plan, plan.validation)[:4]


@pytest.mark.parametrize("curve", [Constant, Cosine, OneCycle])
def test_a_warm_up_is_the_same_in_any_unit(curve):
    plan = Schedule("by_records", "4epochs", records_per_epoch=96).resolve(16, None)
    units = ("1epoch", "6batches", "96records", "25%")
    rates = [list(map(curve(plan, warmup), plan.steps())) for warmup in units]
    assert all(each == rates[0] for each in rates)
    assert rates[0][0] < rates[0][4] < rates[0][6] == 1


def test_the_curves_have_their_textbook_values():
    plan = Schedule("by_batches", "8batches").resolve(1, None)
    assert list(map(Constant(plan, "4batches"), plan.steps())) == [0.25, 0.5, 0.75, 1, 1, 1, 1, 1]
    assert (
        list(map(Step(plan, ["50%", "6batches"], 0.5), plan.steps()))
        == [1] * 4 + [0.5] * 2 + [0.25] * 2
    )
    expected = [(1 + math.cos(math.pi * done / 8)) / 2 for done in range(8)]
    assert list(map(Cosine(plan), plan.steps())) == pytest.approx(expected)


@pytest.mark.parametrize(
    "length", ["0epochs", "-1batches", "3", "many", "1.5batches", "50%", "2hours", "1e30epochs"]
)
def test_a_length_that_is_no_duration_is_refused_by_name(length):
    with pytest.raises(UserError, match=r"schedule\.length="):
        Schedule("by_dataset", length).resolve(4, 10)
