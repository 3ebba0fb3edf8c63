"""`train_step=`, against loops in plain PyTorch."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from support.runs import assert_same_run, checkpoint, column, weights
from toys.own import Blobs, StopAt, Stoppable, batches, node, own
from toys.ranks import own_on_ranks

RUN = "hydra.run.dir=run"
SAM = ("train_step=sam", "train_step.rho=0.3", "micro_batch_size=2", "schedule.log_every=1batch")


class Block(nn.Sequential):
    pass


def normed(dropout=0.0):
    torch.manual_seed(0)
    block = Block(
        nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6, eps=0.1), nn.Dropout(dropout), nn.Tanh()
    )
    return nn.Sequential(block, nn.Linear(6, 3))


def mean_loss(model, batch, size):
    pieces = zip(batch[0].split(size), batch[1].split(size), strict=True)
    return sum(functional.cross_entropy(model(x), y, reduction="sum") for x, y in pieces) / 8


def sam_by_hand(max_norm=math.inf):
    model, losses = normed(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for batch in batches(Blobs()):
        (loss := mean_loss(model, batch, 2)).backward()
        losses.append(loss.item())
        before = {name: value.clone() for name, value in model.state_dict().items()}
        norm = torch.cat([p.grad.flatten() for p in model.parameters()]).norm()
        for parameter in model.parameters():
            parameter.data += 0.3 * parameter.grad / norm
        optimizer.zero_grad()
        mean_loss(model, batch, 2).backward()
        model.load_state_dict(before)  # and the statistics that the first pass left
        nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
        optimizer.zero_grad()
    return model, losses


@pytest.mark.parametrize("max_norm", [None, 0.2])
def test_sam_is_the_plain_loops_with_accumulation_batchnorm_and_clipping(cli, max_norm):
    cli("train", *own(normed), *SAM, f"clip_grad_norm={max_norm or 'null'}", RUN)
    model, losses = sam_by_hand(max_norm or math.inf)
    torch.testing.assert_close(weights("run"), model.state_dict())
    assert column("run", "train/loss") == pytest.approx(losses, abs=1e-5)


def test_sam_resumes_to_the_bit(cli, interrupted):
    overrides = (*own(node(normed, dropout=0.3)), *SAM, "ema_decay=0.5")
    cli("train", *overrides, "hydra.run.dir=whole")
    interrupted(21, "train", *overrides, RUN)  # in the third step's second backward pass
    cli("resume", "run")
    assert_same_run("run", "whole")
    assert "equal, to the bit" in cli("replay", "run", "--step=8", "--tolerance=0").out


class Draws:
    """Adds noise, which every rank must draw alike."""

    def __call__(self, step):
        step.backward()
        for parameter in step.parameters:
            parameter.grad += torch.randn_like(parameter)
        step.optimize()


@pytest.mark.slow
def test_two_ranks_give_the_same_under_every_strategy_and_across_a_resume(cli):
    top = {"callbacks": {"stop": node(StopAt, step=3)}}
    base = (*own(normed, top=top), *SAM)
    runs = {"ddp": base, "broken": base, "broken+": base, "exact": (*base, "exact=true")}
    runs["fsdp"] = (*base, "parallel=fsdp", "parallel.blocks=Block")
    runs["draws"] = (*own(name="draws", top={"train_step": node(Draws)}),)
    runs["lbfgs"] = lbfgs("lbfgs")
    own_on_ranks(2, runs)
    expected = dict(sam_by_hand()[0].named_parameters())
    for name in ("ddp", "exact", "fsdp"):
        torch.testing.assert_close({key: weights(name)[key] for key in expected}, expected)
    assert_same_run("broken", "ddp")
    for name in ("exact", "draws", "lbfgs"):
        cli("train", *runs[name], f"hydra.run.dir=one_{name}")
        torch.testing.assert_close(weights(name), weights(f"one_{name}"), rtol=0, atol=1e-4)
    assert_same_run("exact", "one_exact")


def twice(step):
    first, gradients = step.backward(), [p.grad.clone() for p in step.parameters]
    assert step.backward() == first
    torch.testing.assert_close([p.grad for p in step.parameters], gradients, rtol=0, atol=0)
    step.optimize()


class Weighted(Stoppable):
    def loss(self, model, batch):
        return super().loss(model, batch)[0], (1 + batch[1]).sum()


@pytest.mark.parametrize("more", ["seed=0", "precision=fp16", "exact=true"])
def test_a_second_backward_repeats_the_first_and_leaves_no_trace(cli, more):
    model, keys = node(normed, dropout=0.3), ("micro_batch_size=4", more)
    cli("train", *own(model, Weighted), *keys, "hydra.run.dir=plain")
    cli("train", *own(model, Weighted, top={"train_step": node(twice)}), *keys, RUN)
    assert_same_run("run", "plain", but=["flops"])
    assert checkpoint("run")["scaler"] == checkpoint("plain")["scaler"]


def overflows_later(step):
    step.backward()
    step.optimize()
    step.parameters[-1].data += math.inf
    step.backward()
    raise AssertionError("the step goes on after an overflow")


def test_under_fp16_an_overflow_in_any_pass_leaves_the_weights_as_they_were(cli):
    cli("train", *own(normed, top={"train_step": node(overflows_later)}), "precision=fp16", RUN)
    for name, first in normed().named_parameters():
        assert torch.equal(weights("run")[name], first)
    assert checkpoint("run")["scaler"]["scale"] == 2**16 / 2**8


def linear():
    torch.manual_seed(0)
    return nn.Linear(4, 3)


def lbfgs(name="own"):
    optimizer = node("torch.optim.LBFGS", lr=0.1, max_iter=3)
    keys = ("micro_batch_size=2", "schedule.length=3batches")
    return *own(linear, optimizer=optimizer, name=name), *keys


def test_lbfgs_is_the_plain_loops_and_resumes(cli, interrupted):
    model = linear()
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3)
    for batch in batches(Blobs(), 3):

        def closure(batch=batch):
            optimizer.zero_grad()
            (loss := mean_loss(model, batch, 8)).backward()
            return loss

        optimizer.step(closure)
    cli("train", *lbfgs(), "hydra.run.dir=whole")
    torch.testing.assert_close(weights("whole"), model.state_dict(), rtol=0, atol=1e-4)
    interrupted(2, "train", *lbfgs(), RUN)
    cli("resume", "run")
    torch.testing.assert_close(weights("run"), weights("whole"), rtol=0, atol=0)


def test_the_shipped_lbfgs_learns_under_fp16_too(cli):
    overrides = [each for each in own(linear) if each != "optimizer=own"]
    keys = ("optimizer=lbfgs", "batch_size=32", "schedule.length=8batches", "precision=fp16")
    cli("train", *overrides, *keys, "schedule.log_every=1batch", RUN)
    first, *_, last = column("run", "train/loss")
    assert last < first / 5


def only_backward(step):
    step.backward()


def only_optimize(step):
    step.optimize()


@pytest.mark.parametrize(
    ("step", "said"), [(only_backward, "did not call"), (only_optimize, "no gradients")]
)
def test_a_step_that_trains_nothing_is_refused(refused, step, said):
    assert said in refused("train", *own(top={"train_step": node(step)}))


def test_what_cannot_take_a_closure_or_be_called_is_refused(refused):
    assert "needs a closure" in refused("plan", *lbfgs(), "parallel=fsdp")
    assert "gives none" in refused("train", *lbfgs(), "train_step=sam")
    head = node("torch.optim.SGD", lr=0.1, params=["bias"])
    shared = own(linear, optimizer=node("torch.optim.LBFGS", lr=1), top={"optimizers": {"b": head}})
    assert "cannot share a loss" in refused("plan", *shared)
    assert "__call__(step)" in refused("plan", *own(top={"train_step": node(Stoppable)}))
