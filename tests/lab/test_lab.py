"""The lab's datasets, models and tasks. Add the tests of your own here."""

import gzip
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from evenstep import UserError
from evenstep.augment import Place
from support.files import cifar, class_folders, put
from support.runs import column, recipe, summary

from evenstep_lab import datasets
from evenstep_lab.augment import Cutout
from evenstep_lab.language import CharTransformer, NextToken
from evenstep_lab.models import SmallCNN
from evenstep_lab.tasks import MetricLearning

SMOKE = ("debug=smoke", "launch.nproc=1", "hydra.run.dir=run")


def test_the_default_config_learns(cli):
    cli("train", "schedule.length=2epochs", "launch.nproc=1", "hydra.run.dir=run")
    assert summary("run")["last"]["val/accuracy"] > 0.7


@pytest.mark.parametrize("side", [4, 28, 65])
def test_the_small_cnn_takes_any_size(side):
    assert SmallCNN(7)(torch.zeros(2, 3, side, side + 1)).shape == (2, 7)


def test_fashion_mnist_reads_idx_files_gzipped_or_not():
    for path in (Path(datasets.__file__).parent / "fashion_sample").glob("*.gz"):
        put(f"data/FashionMNIST/raw/{path.stem}", gzip.decompress(path.read_bytes()))
    plain, zipped = datasets.fashion_mnist("data", "test", False), datasets.fashion_sample("test")
    assert plain.x.shape == (1000, 1, 28, 28) and np.array_equal(plain.x, zipped.x)


@pytest.mark.parametrize("classes", [10, 100])
def test_cifar_reads_the_real_format(cli, classes):
    images, labels = cifar("data", classes)
    dataset = getattr(datasets, f"cifar{classes}")("data", "train", download=False)
    assert np.array_equal(dataset.x, images) and np.array_equal(dataset.targets, labels)
    assert f"{classes} classes" in cli("plan", f"dataset=cifar{classes}").out


def test_a_failed_download_says_where_to_put_the_files(monkeypatch):
    monkeypatch.setattr("torchvision.datasets.CIFAR10.url", Path("nothing").absolute().as_uri())
    with pytest.raises(UserError, match=r"(?s)download failed.*Unpack cifar-10-python.* in .*data"):
        datasets.cifar10("data", "train")


def test_cutout_blacks_out_one_square():
    cutout = Cutout(size=4, padding=0, mean=[0.0], std=[1.0])
    images = cutout.batch(torch.ones(50, 1, 16, 16), Place(0, range(50), 0, True))
    black = (images == 0).sum((1, 2, 3))
    assert black.max() == 16 and black.min() >= 4


def test_the_triplet_loss_takes_each_anchors_hardest_pair():
    points = torch.nn.functional.normalize(
        torch.randn(7, 3, generator=torch.Generator().manual_seed(0))
    )
    labels, expected = torch.tensor([0, 0, 0, 1, 1, 1, 2]), 0
    for anchor in range(6):  # the last has no positive
        distances, alike = (points - points[anchor]).norm(dim=1), labels == labels[anchor]
        expected += max(0, distances[alike].max() - distances[~alike].min() + 0.2)
    loss, anchors = MetricLearning(0.2).loss(torch.nn.Identity(), (points, labels))
    assert anchors == 6 and float(loss) == pytest.approx(float(expected), abs=1e-5)


def test_recall_at_1_looks_at_the_nearest_other_record():
    angles = torch.tensor([0.0, 0.1, 0.3, 2.0])
    outputs = {
        "embedding": torch.stack([angles.cos(), angles.sin()], 1),
        "label": torch.tensor([0, 0, 1, 1]),
    }
    assert MetricLearning().metrics(outputs) == {"recall_at_1": 0.75}


def test_the_language_model_cannot_see_ahead():
    model, tokens = CharTransformer(10, 6).eval(), torch.tensor([[1, 2, 3, 4], [1, 2, 3, 9]])
    with torch.no_grad():
        first, second = model(tokens)
    assert torch.allclose(first[:3], second[:3], atol=1e-6) and not torch.allclose(
        first[3], second[3]
    )


@pytest.mark.slow
def test_the_language_model_recipe_learns(cli):
    cli("train", recipe("char_lm"), *SMOKE, "schedule.length=40batches")
    assert summary("run")["last"]["val/bits_per_token"] < 5.5  # guessing takes 8


@pytest.mark.parametrize(
    "overrides",
    [
        "experiment=metric_learning",
        "experiment=metric_learning sampler=triplet",
        "experiment=fashion_mnist dataset.root={sample}",
        "experiment=cifar10 batch_size=8",
        "experiment=imagenet dataset.root=photos {tiny} micro_batch_size=2 precision=fp32",
        "experiment=imagenet_trivial dataset.root=photos batch_size=4 micro_batch_size=2 "
        "precision=fp32 augment.base.size=80 augment.base.start_size=64 lr.warmup=null "
        "optimizer.lr=0.0001",
        "experiment=finetune dataset.root=photos {tiny} model.pretrained=false",
        *(
            f"augment={name}"
            for name in ("none", "normalize", "cutout", "mixup", "cutmix", "randaugment")
        ),
        "augment=imagenet_mix dataset=image_folder dataset.root=photos augment.base.size=16",
        "lr=one_cycle logger=files",
    ],
)
def test_each_recipe_and_choice_takes_its_steps(cli, overrides):
    if overrides.startswith("experiment="):
        recipe(overrides.split()[0].partition("=")[2])
    if "finetune" in overrides:
        pytest.importorskip("timm")
    cifar("data")
    class_folders("photos/train")
    class_folders("photos/val", 1, seed=1)
    sample = Path(datasets.__file__).parent / "fashion_sample"
    overrides = overrides.replace("{tiny}", "batch_size=4 augment.size=32")
    cli("train", *(each.format(sample=sample) for each in overrides.split()), *SMOKE)
    losses = column("run", "train/loss")
    assert len(losses) == 4 and all(map(math.isfinite, losses)) and summary("run")["best"]


def test_the_task_for_bytes_names_the_one_for_rows_of_tokens():
    with pytest.raises(UserError, match="task=causal_lm"):
        NextToken().loss(None, {"input_ids": None})
