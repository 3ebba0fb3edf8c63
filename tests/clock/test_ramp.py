"""`batch_ramp` and tokens, against a loop that counts batches one by one."""

import random

import pytest

from evenstep import UserError
from evenstep.clock import Schedule
from evenstep.clock.ramp import RampStage
from support.runs import assert_same_run, column
from toys.own import Blobs, own
from toys.running import TOY, records


@pytest.mark.parametrize("seed", range(200))
def test_a_batchs_size_follows_its_first_position(seed):
    draws = random.Random(seed)
    rule, epoch, final = (
        draws.choice(["carry", "short"]),
        draws.randint(1, 30),
        draws.randint(1, 12),
    )
    sizes, first = [draws.randint(1, 12) for _ in range(2)], draws.randint(1, 9)
    until = 12 * first + draws.randint(1, 60)
    stages = [RampStage(f"{first}batches", sizes[0]), RampStage(f"{3 * until}tokens", sizes[1])]
    schedule = Schedule("by_records", "300records", last_batch=rule, records_per_epoch=epoch)
    plan, expected, at = schedule.resolve(final, None, 3, stages), [], 0
    while at < 300:
        size = sizes[0] if len(expected) < first else sizes[1] if at < until else final
        stop = at + size if rule == "carry" else min(at + size, (at // epoch + 1) * epoch)
        expected.append(range(at, stop))
        at = stop
    assert [plan.ruler.positions(step) for step in plan.steps()] == expected
    assert {len(each) for each in expected} <= {*plan.ruler.batch_sizes}
    for step, batch in enumerate(expected, 1):
        assert {plan.ruler.step_reaching(position + 1) for position in batch} == {step}


def test_a_long_ramp_resolves_at_once():
    plan = Schedule("by_batches", "1e15records").resolve(
        1000, None, None, [RampStage("1e14records", 10)]
    )
    assert plan.total_steps == 10**13 + 9 * 10**11


def test_tokens_need_a_dataset_that_counts_them():
    with pytest.raises(UserError, match="tokens_per_record"):
        Schedule("by_batches", "100tokens").resolve(1, None)


RAMP = "batch_ramp=[{until:2batches,batch_size:2},{until:13records,batch_size:3}]"


def test_a_ramp_keeps_the_order_of_records(cli):
    cli("train", *TOY, RAMP, "task.seen=ramped")
    cli("train", *TOY, "task.seen=plain")
    ramped, plain = records("ramped"), records("plain")
    assert list(map(len, ramped))[:7] == [2, 2, 3, 3, 3, 8, 8]
    flat = [[record for step in steps for record in step][:60] for steps in (ramped, plain)]
    assert flat[0] == flat[1]


class Counted(Blobs):
    tokens_per_record = 10


def test_tokens_are_logged_and_a_ramp_resumes(cli, interrupted):
    overrides = (*own(data=Counted), RAMP, "schedule.length=300tokens", "schedule.log_every=1batch")
    cli("train", *overrides, "hydra.run.dir=whole")
    assert column("whole", "tokens") == [20, 40, 70, 100, 130, 210, 290, 370]
    rates = zip(
        column("whole", "perf/tokens_per_s"), column("whole", "perf/records_per_s"), strict=True
    )
    assert all(tokens == pytest.approx(10 * each, abs=0.1) for tokens, each in rates)
    interrupted(3, "train", *overrides, "hydra.run.dir=run")
    cli("resume", "run")
    assert_same_run("run", "whole")
    cli("eval", "run")


@pytest.mark.parametrize(
    "other",
    ["schedule.last_batch=drop", "sampler=pk sampler.k=2", "sampler=torch_batches batch_size=12"],
)
def test_what_ties_the_order_to_the_batch_size_refuses_a_ramp(refused, other):
    assert "batch_ramp" in refused(
        "plan", *TOY, "batch_ramp=[{until:2batches,batch_size:4}]", *other.split()
    )
