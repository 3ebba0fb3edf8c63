"""Outputs of every kind, torchmetrics, several sets and failures, on one rank and on three."""

import csv
import json
import os
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.nn import functional
from torchvision.tv_tensors import BoundingBoxes

from evenstep.training import Sum
from support.runs import assert_same_run, checkpoint, rows, summary, weights
from toys.own import Blobs, Stoppable, mlp, node, own, whole
from toys.ranks import own_on_ranks
from toys.running import EVENSTEP, Process

RUN, SMALL = "hydra.run.dir=run", "val_batch_size=5"  # 11 records: the last batch has one


class Varied(Stoppable):
    def evaluate(self, model, batch):
        inputs, labels = batch
        guesses = model(inputs).argmax(1)
        return {
            "loss": self.loss(model, batch)[0],
            "padded": labels[:, None].expand(-1, 1 + int(labels.sum())),
            "squeezed": inputs[:, :1].squeeze(),
            "texts": [f"class {label}" for label in labels.tolist()],
            "dicts": [{"boxes": torch.ones(label, 4)} for label in labels.tolist()],
            "ids": [[7] * label for label in labels.tolist()],
            "pairs": Sum(torch.bincount(labels * 3 + guesses, minlength=9).view(3, 3)),
        }

    def metrics(self, outputs):
        seen = {
            "padded": [int(row[0]) for row in outputs["padded"]],
            "squeezed": outputs["squeezed"].tolist(),
            "texts": outputs["texts"],
            "dicts": [len(each["boxes"]) for each in outputs["dicts"]],
            "ids": list(map(len, outputs["ids"])),
            "pairs": outputs["pairs"].tolist(),
        }
        table = [{"text": "=1+1", "count": torch.tensor(2)}]
        return {"seen": json.dumps(seen), "table": table, "image": Image.new("L", (3, 2))}


def trained(run):
    (model := mlp()).load_state_dict(weights(run))
    return model.requires_grad_(False)


def assert_got_every_row_in_order(run):
    inputs, labels = whole(Blobs(11))
    pairs = torch.zeros(3, 3, dtype=torch.long)
    for label, guess in zip(labels, trained(run)(inputs).argmax(1), strict=True):
        pairs[label, guess] += 1
    assert json.loads(Path(run, "media/val/seen/00000008.txt").read_text()) == {
        **dict.fromkeys(["padded", "dicts", "ids"], labels.tolist()),
        "squeezed": inputs[:, 0].tolist(),
        "texts": [f"class {label}" for label in labels.tolist()],
        "pairs": pairs.tolist(),
    }


def test_metrics_gets_rows_of_any_kind_and_may_return_media(cli):
    cli("train", *own(task=Varied), SMALL, RUN)
    assert_got_every_row_in_order("run")
    with Path("run/media/val/table/00000008.csv").open() as file:
        assert list(csv.reader(file)) == [["text", "count"], ["'=1+1", "2"]]
    assert Image.open("run/media/val/image/00000004.png").size == (3, 2)
    assert "class 2" in Path("run/report.html").read_text()


class Odd(Stoppable):
    def evaluate(self, model, batch):
        values = {"dict": {}, "texts": ["a"], "sum": Sum(torch.ones(2)), "objects": [Odd()]}
        return {"odd": values[os.environ["TOY_ODD"]]}


@pytest.mark.parametrize("kind", ["dict", "texts", "sum", "objects"])
def test_an_output_that_cannot_be_used_is_named(refused, monkeypatch, kind):
    monkeypatch.setenv("TOY_ODD", kind)
    assert "output odd" in refused("train", *own(task=Odd), RUN)
    assert checkpoint("run")["step"] == 4


def boxes_of(inputs, scores):
    corners = inputs[:, None, :2].abs() * 10
    boxes = torch.cat([corners, corners + 10], 2)
    label = torch.zeros(1, dtype=torch.long)
    found = [
        {"boxes": b + s, "scores": s[None], "labels": label}
        for b, s in zip(boxes, scores, strict=True)
    ]
    return found, [{"boxes": each, "labels": label} for each in boxes]


class Holding(Stoppable):
    """It neither resets its metrics nor has a `metrics` of its own."""

    def __init__(self):
        import torchmetrics
        from torchmetrics.detection import MeanAveragePrecision

        options = {"task": "multiclass", "num_classes": 3, "average": "macro"}
        both = {"f1": torchmetrics.F1Score(**options), "recall": torchmetrics.Recall(**options)}
        self.both, self.auroc = torchmetrics.MetricCollection(both), torchmetrics.AUROC(**options)
        self.pearson, self.detection = torchmetrics.PearsonCorrCoef(), MeanAveragePrecision()

    def evaluate(self, model, batch):
        logits = model(batch[0])
        self.both.update(logits, batch[1])
        self.auroc.update(logits.softmax(1), batch[1])
        self.pearson.update(logits[:, 0], batch[0][:, 0])
        found, targets = boxes_of(batch[0], logits[:, 0].sigmoid())
        for each in targets:  # a subclass of Tensor, as torchvision's datasets give
            each["boxes"] = BoundingBoxes(each["boxes"], format="XYXY", canvas_size=(99, 99))
        self.detection.update(found, targets)
        return {"loss": self.loss(model, batch)[0]}


def assert_has_the_values_of_one_update(run):
    (task := Holding()).evaluate(trained(run), whole(Blobs(11)))
    expected = task.both.compute() | {"map": task.detection.compute()["map"]}
    expected |= {"auroc": task.auroc.compute(), "pearson": task.pearson.compute()}
    for name, value in expected.items():
        assert 0 < abs(value) <= 1
        assert summary(run)["last"][f"val/{name}"] == pytest.approx(float(value), abs=1e-5), name


def test_torchmetrics_are_computed_and_reset(cli):
    pytest.importorskip("pycocotools")
    cli("train", *own(task=Holding), SMALL, RUN)
    assert_has_the_values_of_one_update("run")


def several_sets(name="own"):
    sets = {"extra_val": {"far": node(Blobs, size=7)}, "test": node(Blobs, size=13)}
    return *own(name=name, **sets), "test_at_end=true", "ema_decay=0.5"


def assert_scored_each_set(run):
    for name, size in (("val", 11), ("val/far", 7), ("test", 13)):
        inputs, labels = whole(Blobs(size))
        (model := mlp()).load_state_dict(weights(run, "best" if name == "test" else "last"))
        expected = functional.cross_entropy(model(inputs), labels).item()
        last = rows(run)[-1]
        assert (last[f"{name}/loss"], last[f"{name}/records"]) == (pytest.approx(expected), size)
        assert f"{name}/ema/loss" in last and "train/loss" in last


def test_named_sets_and_the_test_pass(cli):
    cli("train", *several_sets(), "best.metric=val/far/loss", "best.mode=max", RUN)
    assert checkpoint("run", "best")["step"] == 4
    assert_scored_each_set("run")
    scores = json.loads(cli("eval", "run", "--split=far", "--json").out)
    assert scores["val/far/loss"] == pytest.approx(rows("run")[0]["val/far/loss"])


@pytest.mark.slow
def test_three_ranks_give_the_same_even_if_one_has_no_batch():
    pytest.importorskip("pycocotools")
    held = own(task=Holding, name="held")
    runs = {"varied": (*own(task=Varied), SMALL), "sets": several_sets("sets")}
    own_on_ranks(
        3, runs | {"held": (*held, "val_batch_size=3"), "few": (*held, "val_batch_size=8")}
    )
    assert_got_every_row_in_order("varied")
    assert_scored_each_set("sets")
    assert_has_the_values_of_one_update("held")
    assert_has_the_values_of_one_update("few")


class Fragile(Stoppable):
    def evaluate(self, model, batch):
        if os.environ.get("TOY_FRAGILE") == os.environ.get("RANK", "0"):
            raise KeyError("the toy's own")
        return {"loss": self.loss(model, batch)[0]}


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_crash_in_validation_costs_no_training(cli, monkeypatch, ranks):
    overrides = (*own(task=Fragile), "schedule.checkpoint_every=never", f"launch.nproc={ranks}")
    if ranks == 1:
        with monkeypatch.context() as patch:
            patch.setenv("TOY_FRAGILE", "0")
            output = cli("train", *overrides, RUN, status=1).err
    else:
        output = Process(*EVENSTEP, "train", *overrides, RUN, TOY_FRAGILE="1").finish(1)
    assert output.count("Traceback") == 1 and "in evaluate" in output
    assert (checkpoint("run")["step"], summary("run")["status"]) == (4, "failed")
    cli("resume", "run")
    cli("train", *overrides, "hydra.run.dir=whole")
    assert_same_run("run", "whole")


class Paired(Stoppable):
    def evaluate(self, model, batch):
        return {"loss": self.loss(model, batch)}


def test_a_sum_and_its_weight_are_not_added_up_as_two_rows(refused):
    assert "output loss is a pair" in refused("train", *own(task=Paired))
