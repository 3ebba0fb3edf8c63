"""The tools for a new model: a range test for its rate, and overfitting one batch."""

import re
from pathlib import Path

import torch
from torch import nn

from support.runs import column
from toys.own import node, own
from toys.running import TOY, records

CURVATURE = 4


def point():
    return nn.ParameterList([torch.ones(1)])


class Bowl:
    def loss(self, model, batch):
        return CURVATURE / 2 * model[0].square().sum(), 1


def test_the_suggested_rate_is_a_tenth_of_that_at_which_descent_turns_unstable(cli, refused):
    overrides = own(point, Bowl, optimizer=node("torch.optim.SGD", lr=0.3))
    printed = cli("find-lr", *overrides, "--low=1e-4", "--steps=100").out
    suggestion = float(re.search(r"optimizer.lr=(\S+)", printed)[1])
    assert 0.05 / CURVATURE < suggestion < 0.3 / CURVATURE  # it is stable up to 2 / CURVATURE
    assert "blew up after" in printed and "optimizer.lr" in Path("find-lr.html").read_text()
    assert not Path("runs").exists()
    Path("notes.html").write_text("mine")
    assert "would be replaced" in refused("find-lr", *overrides, "--out=notes.html")


def test_a_loss_that_never_falls_gets_no_suggestion(cli):
    printed = cli("find-lr", *own(), "--high=1e-5", "--steps=40").out
    assert "hardly fell" in printed and "optimizer.lr=" not in printed


def test_overfitting_repeats_one_batch_until_its_loss_is_gone(cli):
    cli("train", *TOY, "debug=overfit", "task.seen=seen", "optimizer.lr=0.3", "hydra.run.dir=run")
    steps = records("seen")
    assert len(set(steps[0])) == 8 and steps == steps[:1] * 200
    assert column("run", "train/loss")[-1] < 0.02
