"""A user's task, sampler, loader, augmentation and logger are checked before training."""

import json
from pathlib import Path

import pytest
from torch import nn

from evenstep.augment import Normalize
from support.runs import column, rows
from toys.own import Stoppable, own
from toys.running import TOY

HERE = "experiment.test_interfaces"


class Minimal:
    def __init__(self, **_options):
        pass

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(
            batch[1]
        )


class Misspelt(Minimal):
    def evalute(self, model, batch):
        return {}


class MisspeltValue(Minimal):
    best_metrc = "val/error"


class MisspeltInInit(Minimal):
    def __init__(self, **_options):
        self.best_metirc = "val/error"


class Swapped(Minimal):
    def loss(self, batch, model):
        pass


class WithHelpers(Minimal, nn.Module):
    def __init__(self, **_options):
        nn.Module.__init__(self)

    def metric(self, logits, labels):
        return (logits.argmax(1) == labels).sum()

    def best_model(self):
        pass

    def loss_fn(self):
        pass

    def evaluate(self, model, batch):
        return {"loss": self.loss(model, batch)[0], "hits": self.metric(model(batch[0]), batch[1])}


class NoModel(Minimal):
    def loss(self, batch):
        pass


class Nothing:
    def __init__(self, **_options):
        pass


class BadSampler(Nothing):
    def record_at(self, positions):
        pass


class BadAugment(Normalize):
    def distrot(self, images, place):
        pass


class BadLogger:
    def log(self, row):
        pass

    def finsh(self, summary):
        pass


class OwnLoader:
    def __init__(self, feed, workers, prefetch):
        self.feed = feed

    def batches(self, micro_batches):
        return (self.feed.deliver(self.feed.read(each), each) for each in micro_batches)


class OwnLogger:
    def log(self, row):
        with Path("logged.jsonl").open("a") as file:
            print(json.dumps(row), file=file)


@pytest.mark.parametrize(
    ("override", "said"),
    [
        (
            f"task._target_={HERE}.Misspelt",
            "defines evalute, which evenstep never uses. Did you mean evaluate?",
        ),
        (f"task._target_={HERE}.MisspeltValue", "Did you mean best_metric?"),
        (f"task._target_={HERE}.MisspeltInInit", "Did you mean best_metric?"),
        (f"task._target_={HERE}.Swapped", "cannot be called as loss(model, batch)"),
        (f"task._target_={HERE}.NoModel", "cannot be called as loss(model, batch)"),
        (f"task._target_={HERE}.Nothing", "needs a method loss(model, batch)"),
        (f"sampler._target_={HERE}.BadSampler", "Did you mean records_at?"),
        (f"loader._target_={HERE}.Nothing", "needs a method batches(micro_batches)"),
        (f"augment._target_={HERE}.BadAugment", "Did you mean distort?"),
        (f"+logger.mine._target_={HERE}.BadLogger", "Did you mean finish?"),
    ],
)
def test_a_mistake_in_an_interface_is_named_before_training(refused, override, said):
    assert said in refused("train", *TOY, override, "hydra.run.dir=run")
    assert said in refused("plan", *TOY, override) and not Path("run").exists()


def test_only_the_required_members_are_needed(cli):
    cli("train", *TOY, "hydra.run.dir=shipped")
    own = [f"task._target_={HERE}.Minimal", f"loader._target_={HERE}.OwnLoader"]
    cli("train", *TOY, *own, f"+logger.mine._target_={HERE}.OwnLogger", "hydra.run.dir=run")
    assert column("run", "train/loss") == column("shipped", "train/loss")
    assert column("run", "val/loss") == pytest.approx(column("shipped", "val/loss"))
    logged = Path("logged.jsonl").read_text().splitlines()
    assert list(map(json.loads, logged)) == rows("run", perf=True)


def test_a_helper_with_a_similar_name_is_no_mistake(cli):
    cli("train", *TOY, "hydra.run.dir=shipped")
    cli("train", *TOY, f"task._target_={HERE}.WithHelpers", "hydra.run.dir=run")
    assert column("run", "val/hits") == column("shipped", "val/accuracy")


class WithOtherPhases(Stoppable):
    phases = ("warm", "cold")


def test_phases_that_are_no_losses_are_refused(refused):
    assert "must be a dict of methods" in refused("train", *own(task=WithOtherPhases))
