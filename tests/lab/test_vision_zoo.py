"""Random vision models against plain timm and torchvision: the inputs, first loss and export."""

import json
from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file
from torch.nn import functional
from torchvision import models
from torchvision.transforms import functional as image_steps

import evenstep
from support.files import class_folders
from support.runs import column, read_json, summary

timm = pytest.importorskip("timm")

# timm's own tiny models, and small ones whose weights declare something unusual.
ZOO = [
    *("test_resnet.r160_in1k", "test_vit.r160_in1k", "test_convnext.r160_in1k"),
    *("test_efficientnet.r160_in1k", "test_nfnet.r160_in1k", "test_byobnet.r160_in1k"),
    *("mobilevit_xxs.cvnets_in1k", "tf_mobilenetv3_small_minimal_100.in1k"),
]
PHOTOS = ("dataset=image_folder", "dataset.root=photos", "batch_size=3", "launch=cpu")
STEPS = ("schedule=by_batches", "schedule.length=2batches", "schedule.validate_first=true")
TRAIN = ("train", *PHOTOS, *STEPS, "optimizer.lr=0.001", "hydra.run.dir=run")


@pytest.fixture(autouse=True)
def _photos(_in_a_folder_of_its_own):
    class_folders("photos/train", 1, size=(320, 280))
    class_folders("photos/val", 1, size=(320, 280), seed=1)


def saved(name, **declared):
    """A folder that timm loads as it would the Hub's, with a trained head of three classes."""
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=3).eval()
    torch.nn.init.normal_(model.get_classifier().weight, std=0.05)
    config = {"architecture": name.partition(".")[0], "num_classes": 3}
    config["pretrained_cfg"] = model.pretrained_cfg | {"num_classes": 3} | declared
    Path("base").mkdir()
    Path("base/config.json").write_text(json.dumps(config))
    torch.save(model.state_dict(), "base/pytorch_model.bin")
    return timm.create_model("local-dir:base", pretrained=True).eval()


@torch.no_grad()
def loss_of(model, prepare, labels=(0, 1, 2)):
    images = torch.stack([prepare(Image.open(p)) for p in sorted(Path("photos/val").glob("*/*"))])
    return functional.cross_entropy(model.eval()(images), torch.tensor(labels)).item()


def as_the_export_says(image):
    steps = read_json("out/preprocessing.json")
    sides = image.size if steps["center_crop_of"] == "each side" else [min(image.size)] * 2
    width, height = (round(side * steps["center_crop_fraction"]) for side in sides)
    left, top = (image.width - width) // 2, (image.height - height) // 2
    crop = image.crop((left, top, left + width, top + height))
    resized = crop.resize(
        steps["resize"]["size"], Image.Resampling[steps["resize"]["mode"].upper()]
    )
    pixels = image_steps.pil_to_tensor(resized) / steps["divide_by"]
    return image_steps.normalize(pixels, steps["mean"], steps["std"])


def timms_own(model):
    return timm.data.create_transform(**timm.data.resolve_model_data_config(model))


@pytest.mark.parametrize(
    ("name", "declared"), [*((each, {}) for each in ZOO), (ZOO[0], {"crop_mode": "squash"})]
)
@pytest.mark.slow
def test_a_timm_model_has_the_librarys_loss_and_its_export_scores_as_the_run_did(
    cli, name, declared
):
    model = saved(name, **declared)
    assert "Warning" not in cli(*TRAIN, "model=timm", "model.name=local-dir:base").out
    # timm resizes and then crops, which moves the crop by a part of a pixel.
    assert column("run", "val/loss")[0] == pytest.approx(loss_of(model, timms_own(model)), rel=2e-2)
    cli("export", "run", "--out=out")
    model.load_state_dict(load_file("out/model.safetensors"))
    best = summary("run")["best"]["val/loss"]
    assert loss_of(model, as_the_export_says) == pytest.approx(best, rel=1e-3)
    steps, wanted = read_json("out/preprocessing.json"), model.pretrained_cfg
    assert [steps["mean"], steps["std"]] == [list(wanted["mean"]), list(wanted["std"])]
    assert steps["resize"]["size"] == list(wanted["input_size"][1:])
    assert steps["resize"]["mode"] == wanted["interpolation"]
    assert steps["center_crop_fraction"] == wanted["crop_pct"]


def test_typed_values_win_and_the_run_keeps_what_it_asked(cli):
    saved(ZOO[1], label_names=["eel", "cat", "dog"], mean=[0.2] * 3)
    command = (*TRAIN, "model=timm", "model.name=local-dir:base", "dataset.std=[0.3]")
    cli(*command)
    augment = yaml.safe_load(Path("run/config.yaml").read_text())["augment"]
    assert (augment["mean"], augment["std"], augment["size"]) == ([0.2] * 3, [0.3], 160)
    assert "finished already" in cli(*command).out
    head = timm.create_model("local-dir:base", pretrained=True).head.weight
    assert torch.equal(evenstep.build("run").model.head.weight, head[[1, 2, 0]])


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:auxiliary heads")
@pytest.mark.parametrize("name", ["googlenet", "squeezenet1_1", "mobilenet_v3_small"])
@pytest.mark.slow
def test_a_torchvision_model_is_built_as_torchvision_builds_it(cli, monkeypatch, name):
    monkeypatch.setenv("TORCH_HOME", str(Path("torch").absolute()))
    weights = models.get_model_weights(name).DEFAULT
    Path("torch/hub/checkpoints").mkdir(parents=True)
    torch.save(
        models.get_model(name).state_dict(), f"torch/hub/checkpoints/{Path(weights.url).name}"
    )
    theirs = models.get_model(name, weights=weights).eval()
    chosen = (*PHOTOS, "model=torchvision", f"model.name={name}", "model.weights=DEFAULT")
    built, images = evenstep.build(*chosen, "model.num_classes=1000"), torch.randn(1, 3, 224, 224)
    assert torch.equal(built.model.eval()(images), theirs(images))
    assert built.config["augment"]["val_crop"] == 224 / weights.transforms().resize_size[0]
    cli(*TRAIN, *chosen, "schedule.length=1batch")
    cli("export", "run", "--out=out")
    assert read_json("out/model.json")["model"].get("transform_input", False) == (
        name == "googlenet"
    )
