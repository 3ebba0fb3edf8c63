"""Saves in the background."""

import json
import os
import time
from pathlib import Path

import pytest
import torch

from evenstep.checkpoints.files import read_checkpoint
from support.runs import assert_same_run, checkpoint, summary
from toys.own import Events, StopAt, Stoppable, mlp, node, own
from toys.ranks import own_on_ranks

RUN = "hydra.run.dir=run"
OFTEN = ("schedule.checkpoint_every=2batches", "checkpoint.keep=9")


class Scored(Stoppable):
    def evaluate(self, model, batch):
        return {"loss": self.loss(model, batch)[0]}


def test_training_goes_on_during_a_save_which_still_holds_its_own_step(cli, monkeypatch):
    overrides = (*own(top={"callbacks": {"disk": node(Events)}}), *OFTEN)
    cli("train", *overrides, "checkpoint.background=false", "hydra.run.dir=waiting")
    save, steps = torch.save, []

    def slow(state, file, **options):
        if not isinstance(state, dict):  # a tensor is being pickled
            return save(state, file, **options)
        give_up = time.monotonic() + 20
        while Events.step < min(state["step"] + 2, 8) and time.monotonic() < give_up:
            time.sleep(0.001)
        steps.append((state["step"], Events.step))
        return save(state, file)

    monkeypatch.setattr(torch, "save", slow)
    cli("train", *overrides, RUN)
    assert steps == [(2, 4), (4, 6), (6, 8), (8, 8)]
    assert_same_run("run", "waiting")
    for name in ("step-2", "step-4"):
        ours, theirs = checkpoint("run", name), checkpoint("waiting", name)
        torch.testing.assert_close(ours["model"], theirs["model"], rtol=0, atol=0)
        torch.testing.assert_close(ours["optimizer"]["state"], theirs["optimizer"]["state"])


class Obstacle:
    """Puts a folder where the checkpoint must go."""

    def after_step(self, context):
        if context.step == 1:
            (context.folder / "checkpoints/last.pt/in the way").mkdir(parents=True)


def test_a_save_that_fails_in_the_background_ends_the_run(refused):
    message = refused("train", *own(top={"callbacks": {"a": node(Obstacle)}}), *OFTEN, RUN)
    assert "the checkpoint of step 2 could not be written" in message
    assert summary("run")["status"] == "failed"
    assert summary("run")["step"] <= 4


def test_a_step_that_is_both_best_and_last_is_written_once(cli):
    cli("train", *own(mlp, Scored), RUN)
    assert summary("run")["best"]["step"] == 8
    assert Path("run/checkpoints/best.pt").samefile("run/checkpoints/last.pt")


class Elsewhere(Stoppable):
    """On rank 1 it hides the checkpoints, as a node with a disk of its own would."""

    def __init__(self):
        from evenstep.checkpoints import restoring

        if os.environ.get("RANK") == "1":
            restoring.read_checkpoint = lambda path, verify: read_checkpoint(path / "absent")


def wide():
    return torch.nn.Sequential(torch.nn.Linear(4, 700), torch.nn.Tanh(), torch.nn.Linear(700, 3))


@pytest.mark.slow
def test_a_rank_that_cannot_see_the_folder_gets_the_checkpoint_from_rank_0(cli):
    top = {"callbacks": {"stop": node(StopAt, step=3)}}
    overrides = own(wide, Elsewhere, top=top)
    own_on_ranks(2, dict.fromkeys(("whole", "broken", "broken+"), overrides))
    assert len(json.loads(Path("broken/run.json").read_text())["sittings"]) == 2
    assert_same_run("broken", "whole")


class WithReference(torch.nn.Module, Stoppable):
    """As DPO has one: a frozen model beside a trained weight."""

    def __init__(self):
        super().__init__()
        self.reference = torch.nn.Linear(4, 3).requires_grad_(False)
        self.scale = torch.nn.Parameter(torch.ones(1))

    def logits(self, model, inputs):
        return self.scale * model(inputs) - self.reference(inputs)

    def evaluate(self, model, batch):
        return {"loss": self.loss(model, batch)[0]}


def test_only_trained_leaves_out_a_tasks_frozen_weights(cli, interrupted):
    cli("train", *own(task=WithReference), "hydra.run.dir=whole")
    interrupted(
        3, "train", *own(task=WithReference), "checkpoint.only_trained=true", "hydra.run.dir=run"
    )
    cli("resume", "run")
    assert list(checkpoint("run")["task"]) == ["scale"]
    assert_same_run("run", "whole")
    assert cli("eval", "run").out == cli("eval", "whole").out
    for name in ("run", "whole"):
        cli("fork", name, "schedule.length=10batches", f"hydra.run.dir={name}_fork")
    assert_same_run("run_fork", "whole_fork")
