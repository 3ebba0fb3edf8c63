"""Regression and multi-label classification."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from evenstep import UserError
from support.files import class_folders, put
from support.runs import summary, weights

from evenstep_lab.models import SmallCNN
from evenstep_lab.numeric_tasks import MultiLabel, Regression
from evenstep_lab.tasks import Classification

RUN = ("launch.nproc=1", "hydra.run.dir=run", "batch_size=4", "schedule.length=2batches")


def test_regression_is_the_mean_squared_error_of_each_record():
    outputs, targets = torch.tensor([[1.0], [2], [6]]), torch.tensor([1.0, 5, 2])
    loss, weight = Regression().loss(nn.Identity(), (outputs, targets))
    assert loss / weight == functional.mse_loss(outputs[:, 0], targets)
    sums = Regression().evaluate(nn.Identity(), (outputs, targets))
    assert sums["mae"] == 7 and Regression().metrics(sums) == {"rmse": math.sqrt(25 / 3)}


def test_multi_label_is_binary_cross_entropy_and_counts_f1():
    logits = torch.tensor([[2.0, 1, -1], [3, -1, -1]])
    batch = logits, torch.tensor([[1, 0, 0], [1, 0, 0]])
    loss, weight = MultiLabel().loss(nn.Identity(), batch)
    expected = functional.binary_cross_entropy_with_logits(logits, batch[1].float())
    torch.testing.assert_close(loss / weight, expected)
    outputs = MultiLabel().evaluate(nn.Identity(), batch)
    assert outputs["exact_match"] == 1
    assert MultiLabel().metrics(outputs) == {"f1": 4 / 5, "macro_f1": 1 / 2}


@pytest.mark.parametrize(("task", "kind"), [(Regression, "number"), (MultiLabel, "multi_label")])
def test_class_numbers_are_not_broadcast_against_the_outputs(task, kind):
    with pytest.raises(UserError, match=f"dataset.label_type={kind}"):
        task().loss(nn.Identity(), (torch.zeros(3, 3), torch.arange(3)))


@pytest.mark.parametrize("loader", ["threads", "workers", "dali"])
@pytest.mark.parametrize(
    ("task", "kind", "label", "outputs"),
    [("regression", "number", "-1.5", 1), ("multi_label", "multi_label", "a|b|c", 3)],
)
def test_both_train_from_a_manifest_with_every_loader(cli, loader, task, kind, label, outputs):
    if loader == "dali":
        pytest.importorskip("nvidia.dali")
    photos = sorted(class_folders("photos", 4).glob("*/*.jpg"))
    put("a.csv", "path,label\n" + "".join(f"{path},{label}\n" for path in photos))
    data = ("dataset=manifest", "dataset.root=a.csv", f"dataset.label_type={kind}")
    options = ("dataset.val_fraction=0.25", "augment.size=16", "loader.workers=1")
    cli("train", *RUN, *data, *options, f"task={task}", f"loader={loader}")
    SmallCNN(outputs).load_state_dict(weights("run", "best"))
    best = summary("run")["best"]
    assert (best["metric"], best["mode"]) in [("val/mae", "min"), ("val/f1", "max")]
    assert best["val/records"] == 3


@pytest.mark.parametrize(
    ("task", "y", "outputs"),
    [("regression", np.ones((8, 2)), 2), ("multi_label", np.eye(8, 5, dtype=np.uint8), 5)],
)
def test_arrays_give_the_model_an_output_for_each_column(cli, task, y, outputs):
    np.savez("a.npz", x=np.random.default_rng(0).integers(0, 256, (8, 8, 8, 3), np.uint8), y=y)
    data = ("dataset=arrays", "dataset.root=a.npz", "dataset.val_fraction=0.25")
    cli("train", *RUN, *data, f"task={task}")
    SmallCNN(outputs).load_state_dict(weights("run", "best"))


@pytest.mark.parametrize("labels", [torch.rand(4), torch.rand(4, 1)])
def test_classification_refuses_labels_that_are_numbers(labels):
    with pytest.raises(UserError, match="task=regression"):
        Classification().loss(torch.nn.Linear(2, 1), (torch.zeros(4, 2), labels))
