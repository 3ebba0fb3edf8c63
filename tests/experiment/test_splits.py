"""No score comes from records that trained the weights or chose the checkpoint."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch import nn

import evenstep
from support.files import class_folders, encoded, photo, put
from support.runs import column, read_json, summary
from toys.own import Blobs, node, own

RUN = "hydra.run.dir=run"
PHOTOS = ("dataset=image_folder", "dataset.root=photos", "augment.size=8", "model.width=2")
SHORT = ("batch_size=8", "schedule=by_batches", "schedule.length=2batches", "launch=cpu")


def sizes(cli, *overrides):
    plan = json.loads(cli("plan", "--json", *overrides).out)
    return plan["dataset_size"], plan["val_size"]


def validated(cli, run, *overrides):
    cli("eval", run, "--predictions=rows.csv", *overrides)
    return {Path(row["file"]) for row in csv.DictReader(Path("rows.csv").read_text().splitlines())}


def test_the_default_run_validates_on_a_tenth_of_the_training_set(cli):
    assert sizes(cli) == (4500, 500)
    built = evenstep.build()
    assert built.val.dataset is built.train.dataset and len(built.test) == 1000
    assert not set(built.val.indices) & set(built.train.indices)


def test_with_nothing_held_out_the_test_split_scores_the_last_weights(cli):
    data = own(val=None, test=node(Blobs, size=11))
    assert (
        "Scoring last.pt"
        in cli("train", *data, "dataset.val_fraction=0", "test_at_end=true", RUN).out
    )
    assert not column("run", "val/loss") and summary("run")["last"]["test/records"] == 11


def test_a_test_split_that_is_validated_on_gives_no_test_score(refused):
    same = own(val=node(Blobs, size=11), test=node(Blobs, size=11))
    assert "chose the checkpoint" in refused("train", *same, "test_at_end=true", RUN)


def test_the_datas_own_validation_split_wins_over_a_recipes(cli, refused):
    class_folders("photos/train", 10)
    recipe = (*PHOTOS, "dataset.default_val_fraction=0.2")
    assert sizes(cli, *PHOTOS) == (30, None) and sizes(cli, *recipe) == (24, 6)
    class_folders("photos/eval", 3, seed=1)
    assert sizes(cli, *recipe) == (30, 9)
    for typed in ("dataset.val_fraction=0.1", "dataset.folds=10"):
        assert "dataset.val=null" in refused("plan", *recipe, typed)
        assert sizes(cli, *recipe, typed, "dataset.val=null") == (27, 3)


def test_equal_contents_in_given_splits_are_counted_and_one_path_is_refused(cli, refused):
    class_folders("photos/train", 3), class_folders("photos/val", 1)
    cli("plan", *PHOTOS)
    assert "3 input(s) of val are in train too" in cli("check", *PHOTOS, status=1).out
    put("a.csv", "path,label,split\nphotos/val/cat/0.jpg,a,train\n./photos/val/cat/0.jpg,a,test\n")
    assert "both train and test" in refused("plan", "dataset=manifest", "dataset.root=a.csv")


def test_a_validation_set_with_other_classes_is_refused(refused):
    class_folders("train", 1), class_folders("val", 1, ("dog", "eel"))
    folders = {
        each: node("torchvision.datasets.ImageFolder", root=each) for each in ("train", "val")
    }
    assert "classes are dog, eel" in refused("plan", *own(**folders))


@pytest.mark.slow
def test_a_fork_never_validates_on_what_its_parent_trained_on(cli, refused):
    class_folders("photos", 20)
    cli("train", *PHOTOS, *SHORT, "dataset.folds=4", "dataset.fold=1", RUN)
    trained = {path.absolute() for path in Path("photos").glob("*/*")} - validated(cli, "run")
    longer = "schedule.length=3batches"
    assert "trained on 15 of them" in refused("fork", "run", longer, "dataset.fold=2")
    assert "trained on 15 of them" in refused("eval", "run", "dataset.fold=2")
    for number in range(9):
        put(f"photos/cat/new{number}.jpg", encoded(photo(100 + number)))
    printed = cli("fork", "run", longer, "hydra.run.dir=fork").out
    assert "that the weights were trained on" in printed and "this is another order" in printed
    assert not validated(cli, "run") & trained
    shutil.rmtree("run")  # the fork keeps its split without its parent
    cli("resume", "fork", "schedule.length=4batches")
    assert len(validated(cli, "fork")) == read_json("fork/plan.json")["val_size"]
    assert not validated(cli, "fork") & trained


def test_a_fork_holds_nothing_out_of_data_that_its_parent_trained_on_whole(cli, refused):
    class_folders("photos"), class_folders("other", seed=1)
    shutil.copytree("photos", "copy")
    cli("train", *PHOTOS, *SHORT, RUN)
    fork = ("fork", "run", "--weights-only", "dataset.val_fraction=0.2")
    for root in ("photos", "copy"):
        assert "trained on" in refused(*fork, f"dataset.root={root}")
    cli(*fork, "dataset.root=other")


class Growing(Blobs):
    def __init__(self, size=32):
        super().__init__(int(Path("size").read_text()))


def test_a_fork_of_a_dataset_that_is_known_only_by_index_refuses_an_edit(cli, refused):
    put("size", "32")
    cli("train", *own(data=Growing, val=None), "dataset.val_fraction=0.25", RUN)
    cli("fork", "run", "--weights-only", "dataset.val_fraction=0.125")
    assert "trained on" in refused(
        "fork", "run", "--weights-only", "dataset.split_seed=1", "dataset.val_fraction=0.9"
    )
    put("size", "33")
    assert "the data has changed" in refused("fork", "run", "--weights-only")


def test_other_data_is_prepared_as_the_runs_own_was(cli):
    class_folders("photos/train", 4), class_folders("photos/val", 2, seed=1)
    cli("train", *PHOTOS, *SHORT, "dataset.mean=[0.1]", "augment.val_crop=0.5", RUN)
    other = ("dataset=image_folder", "dataset.root=photos")
    loss = summary("run")["best"]["val/loss"]
    assert json.loads(cli("eval", "run", "--json", *other).out)["val/loss"] == pytest.approx(loss)
    for override in ("dataset.mean=[0.9]", "augment.size=16", "augment=imagenet"):
        scores = json.loads(cli("eval", "run", "--json", *other, override).out)
        assert scores["val/loss"] != pytest.approx(loss)


def pixels():
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 2))


@pytest.mark.parametrize("loader", ["loader=auto", "loader=threads loader.cache=16", "loader=dali"])
def test_validation_sees_the_same_pixels_under_every_loader(cli, loader):
    if "dali" in loader:
        pytest.importorskip("nvidia.dali")
    draws = np.random.default_rng(0)
    for name in ("train/a/0", "train/b/0", "val/a/0", "val/b/0"):
        image = Image.fromarray(draws.integers(0, 256, (200, 300, 3), dtype=np.uint8))
        put(f"photos/{name}.jpg", encoded(image, quality=95))
    put("conf/model/pixels.yaml", json.dumps(node(pixels)))
    photos = ("--config-dir=conf", "model=pixels", *PHOTOS[:2], "augment.size=16", *SHORT)
    cli("train", *photos, "optimizer.lr=0.001", *loader.split(), RUN)
    plain = json.loads(cli("eval", "run", "--json", "loader=workers", "loader.workers=0").out)
    assert summary("run")["best"]["val/loss"] == pytest.approx(plain["val/loss"], rel=1e-5)


@pytest.mark.slow
def test_a_sweep_does_not_skip_a_job_whose_data_has_changed(cli):
    class_folders("photos")
    sweep = ("train", "--multirun", *PHOTOS, *SHORT, "hydra.sweep.dir=sweep")
    cli(*sweep, "seed=0,1")
    put("photos/cat/0.jpg", encoded(photo(99)))
    assert "data has changed" in cli(*sweep, "seed=0,1,2", status=1).out
    rows = csv.DictReader(Path("sweep/summary.csv").read_text().splitlines())
    assert sorted(row["runs"] for row in rows if row["metric"] == "train/loss") == ["1", "2"]
