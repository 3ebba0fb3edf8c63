"""`predict`, `export`, `load` and `build`."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torchvision.transforms.v2 import functional

import evenstep
from support.files import class_folders, put
from support.runs import checkpoint, read_json, weights
from toys.own import Blobs, Stoppable, node, own

from evenstep_lab.datasets import fashion_sample
from evenstep_lab.models import SmallCNN

PHOTOS = ("dataset=image_folder", "dataset.root=photos", "augment.size=16", "batch_size=6")
SHORT = ("launch=cpu", "model.width=4", "schedule.length=20batches", "hydra.run.dir=run")


def table(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def photo_run(cli):
    class_folders("photos/train"), class_folders("photos/val", 2, seed=1)
    cli("train", *PHOTOS, *SHORT, "schedule.validate_every=never", "ema_decay=0.5")
    shutil.rmtree("photos")  # none of this needs the data
    class_folders("new", 2, seed=2, size=(32, 48))
    put("new/notes.txt", "")


def test_an_export_alone_gives_what_predict_gives(cli, photo_run):
    assert "best.pt, of step 20" in cli("predict", "run", "new", "--out=found.csv").out
    cli("export", "run", "--out=exported")
    (model := SmallCNN(3, width=4).eval()).load_state_dict(load_file("exported/model.safetensors"))
    steps, classes = read_json("exported/preprocessing.json"), read_json("exported/classes.json")
    found = table("found.csv")
    assert [row["path"] for row in found] == sorted(map(str, Path("new").glob("*/*.jpg")))
    for row in found:
        image = functional.pil_to_tensor(Image.open(row["path"]))
        image = functional.center_crop(image, round(32 * steps["center_crop_fraction"]))
        image = functional.resize(image, steps["resize"]["size"]) / steps["divide_by"]
        scores = model(functional.normalize(image, steps["mean"], steps["std"])[None]).softmax(1)
        assert row["prediction"] == classes["classes"][scores.argmax()] and "label" not in row
        assert float(row["confidence"]) == pytest.approx(scores.max().item(), abs=0.02)


@pytest.mark.slow
def test_two_ranks_predict_the_same_file(cli, photo_run):
    cli("predict", "run", "new", "--out=one.csv", "val_batch_size=2")
    cli("predict", "run", "new", "--out=two.csv", "val_batch_size=2", "launch.nproc=2")
    assert table("two.csv") == table("one.csv")


@pytest.mark.slow
def test_onnx_gives_the_models_outputs(cli, photo_run):
    onnxruntime = pytest.importorskip("onnxruntime")
    cli("export", "run", "--out=exported", "--format=onnx", "--weights=ema")
    images = torch.randn(5, 3, 16, 16)
    (theirs,) = onnxruntime.InferenceSession("exported/model.onnx").run(
        None, {"input": images.numpy()}
    )
    (model := SmallCNN(3, width=4).eval()).load_state_dict(checkpoint("run")["ema"])
    np.testing.assert_allclose(theirs, model(images).detach(), atol=1e-4)


def test_a_run_on_arrays_takes_images_and_arrays(cli, refused):
    cli("train", *SHORT)
    cli("eval", "run", "--predictions=expected.csv", "--split=test")
    images = fashion_sample("test").x[:9, 0]
    Path("new").mkdir()
    for number, image in enumerate(images):
        Image.fromarray(image).save(f"new/{number}.png")
    np.save("new.npy", images), np.save("wrong.npy", images[:, :9])
    for source in ("new", "new.npy"):
        cli("predict", "run", source, "--out=found.csv")
        for row, expected in zip(table("found.csv"), table("expected.csv")[:9], strict=True):
            assert row["prediction"] == expected["prediction_name"]
            assert float(row["confidence"]) == pytest.approx(
                float(expected["confidence"]), abs=1e-4
            )
    assert "[1, 28, 28]" in refused("predict", "run", "wrong.npy", "--out=found.csv")


class Telling(Stoppable):
    def predict(self, model, batch):
        return {"said": [{"first": row[:1], "text": "=é"} for row in batch[0]]}


def test_a_dataset_of_ones_own_is_named_in_a_yaml_file(cli, refused):
    cli("train", *own(task=Telling), "hydra.run.dir=run")
    assert "YAML" in refused("predict", "run", class_folders("new"), "--out=found.csv")
    cli("predict", "run", put("new.yaml", json.dumps(node(Blobs, size=3))), "--out=found.jsonl")
    assert list(map(json.loads, Path("found.jsonl").read_text().splitlines())) == [
        {"record": n, "said": {"first": row[:1].tolist(), "text": "=é"}}
        for n, row in enumerate(Blobs(3).x)
    ]


def test_load_takes_the_weights_that_the_best_metric_is_of(cli):
    cli("train", *own(), "ema_decay=0.5", "best.metric=val/ema/loss", "hydra.run.dir=run")
    before = torch.get_rng_state()
    model = evenstep.load("run")
    assert not model.training and torch.get_rng_state().equal(before)
    torch.testing.assert_close(model.state_dict(), checkpoint("run", "best")["ema"])
    torch.testing.assert_close(evenstep.load("run", "last", "model").state_dict(), weights("run"))


def test_build_gives_a_configs_objects_and_batches():
    built = evenstep.build(*own())
    assert (len(built.train), len(built.val), built.test) == (32, 11, None)
    assert (
        built.batch(2)[0].equal(Blobs().x[8:16])
        and built.task.loss(built.model, built.batch())[1] == 8
    )


def test_a_fork_knows_the_photos_of_its_parent_again_under_other_names(cli):
    class_folders("photos")
    cli("train", *PHOTOS, *SHORT, "dataset.val_fraction=0.3", "schedule.length=2batches")
    cli("eval", "run", "--predictions=before.csv")
    Path("photos/cat").rename("photos/fox")
    for path in sorted(Path("photos").glob("fox/[0-2].jpg")):
        shutil.copy(
            path.rename(path.with_stem(f"new_{path.stem}")), path.with_stem(f"copy_{path.stem}")
        )
    said = cli("fork", "run", "schedule.length=3batches", "hydra.run.dir=fork").out
    assert "cat now stands for dog" in said
    cli("eval", "fork", "--predictions=after.csv")
    before, after = ({row["file"] for row in table(f"{n}.csv")} for n in ("before", "after"))
    assert (
        after
        and {re.sub(r"/(new|copy)_", "/", n).replace("/fox/", "/cat/") for n in after} <= before
    )
