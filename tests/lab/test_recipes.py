"""The recipes are the same on any number of ranks, resume exactly, and equal plain loops."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.functional import normalize, softplus

import evenstep
from support import runs
from support.runs import assert_same_run, checkpoint, column, rows, weights

from evenstep_lab.frechet import frechet_distance
from evenstep_lab.scenes import Scenes

STEPS = 6
SHORT = (
    *(f"schedule.length={STEPS}batches", "schedule.log_every=1batch", "launch.device=cpu"),
    *("schedule.validate_every=3batches", "batch_size=8", "micro_batch_size=4"),
)
RECIPES = {
    "segmentation": ["dataset.val.size=8"],
    "detection": ["dataset.val.size=8"],
    "gan": ["dataset.val_fraction=0.004"],
    "diffusion": ["dataset.val_fraction=0.004", "task.sampling_steps=2"],
    "byol": ["dataset.val_fraction=0.004"],
    "unfreeze": ["dataset.val.per_class=2"],
}
HELPERS = """
import os
import signal

import torch


class Watch:
    def after_step(self, context):
        if str(context.step) == os.environ.get("STOP_AT") and context.rank == 0:
            os.kill(os.getpid(), signal.SIGTERM)

    def on_end(self, context):
        torch.save(dict(context.model.named_parameters()), context.folder / f"{context.rank}.pt")
"""


@pytest.fixture(autouse=True)
def _helpers(tmp_path, monkeypatch):
    """In a file, so that other ranks can import them."""
    (tmp_path / "recipe_helpers.py").write_text(HELPERS)
    monkeypatch.syspath_prepend(tmp_path)


def short(recipe, *more):
    if recipe == "detection":
        pytest.importorskip("torchmetrics")
        pytest.importorskip("pycocotools")
    watch = "+callbacks.watch._target_=recipe_helpers.Watch"
    return [runs.recipe(recipe), *SHORT, *RECIPES[recipe], watch, *more]


def on_two_ranks(*arguments, status=0):
    command = [sys.executable, "-m", "evenstep", *arguments, "launch.nproc=2"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stdout + done.stderr


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_stopped_run_resumes_to_the_same_bits(cli, monkeypatch, recipe):
    cli("train", *short(recipe), "hydra.run.dir=whole")
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "2")  # between two of the GAN's generator steps, and unfreezings
        cli("train", *short(recipe), "hydra.run.dir=broken", status=75)
    assert checkpoint("broken")["step"] < STEPS
    cli("resume", "broken")
    assert_same_run("broken", "whole")
    pictures = [path.relative_to("whole") for path in Path("whole").glob("media/**/*.png")]
    assert pictures
    for picture in pictures:
        assert ("broken" / picture).read_bytes() == ("whole" / picture).read_bytes()


def assert_same_training(run, reference):
    """Validation is left out: BatchNorm's running statistics depend on the number of ranks."""
    names = {name for row in rows(reference) for name in row if name.startswith(("train/", "lr"))}
    assert max(len(column(run, name)) for name in names) == STEPS
    for name in names:
        assert column(run, name) == pytest.approx(column(reference, name), rel=1e-3), name


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [name for name in RECIPES if name != "unfreeze"])
def test_two_ranks_log_the_training_numbers_of_one(cli, recipe):
    cli("train", *short(recipe), "hydra.run.dir=one")
    on_two_ranks("train", *short(recipe), "hydra.run.dir=two")
    assert_same_training("two", "one")


@pytest.mark.slow
def test_two_ranks_unfreeze_together_after_a_resume_and_train_as_one_does(cli, monkeypatch):
    cli("train", *short("unfreeze"), "hydra.run.dir=one")
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "1")
        on_two_ranks("train", *short("unfreeze"), "hydra.run.dir=two", status=75)
    stopped = weights("two")
    untrained = evenstep.build(*short("unfreeze")).model.state_dict()
    assert torch.equal(stopped["features.0.weight"], untrained["features.0.weight"])
    on_two_ranks("resume", "two")
    first, second = (torch.load(f"two/{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not [name for name in first if torch.equal(first[name], stopped[name])]
    assert_same_training("two", "one")


def test_unfreeze_starts_from_the_features_that_byol_learned(cli):
    cli("train", *short("byol"), "hydra.run.dir=byol")
    frozen = ("callbacks.lower.until=null", "parent.run=byol", "parent.take=weights")
    cli("train", *short("unfreeze", *frozen), "hydra.run.dir=run")
    learned, tuned = weights("byol"), weights("run")
    for name in ("features.0.weight", "features.2.running_mean"):
        assert torch.equal(tuned[name], learned[name])
    assert not torch.equal(tuned["features.14.weight"], learned["features.14.weight"])
    assert len(column("run", "val/accuracy")) == len(column("run", "val/dim/accuracy")) == 2


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def test_the_gan_equals_a_plain_loop(cli, monkeypatch):
    overrides = short("gan", "lr=constant")
    monkeypatch.setattr(
        "evenstep_lab.gan.Adversarial.noise", lambda _, model, images: images.flatten(1)[:, 400:432]
    )
    cli("train", *overrides, "hydra.run.dir=run")
    built = evenstep.build(*overrides)
    model, critic_losses, generator_losses = built.model.train(), [], []
    critic, generator = model.critic, model.generator
    of_critic = torch.optim.Adam(critic.parameters(), 5e-4, (0.5, 0.99))
    of_generator = torch.optim.Adam(generator.parameters(), 2e-3, (0.5, 0.99))
    for step in range(1, STEPS + 1):
        images = built.batch(step)[0]
        fakes = generator(images.flatten(1)[:, 400:432])
        loss = softplus(-critic(images)).mean() + softplus(critic(fakes.detach())).mean()
        critic_losses.append(descend(of_critic, loss))
        if step % 3 == 0:
            generator_losses.append(descend(of_generator, softplus(-critic(fakes)).mean()))
    assert column("run", "train/critic/loss") == pytest.approx(critic_losses, rel=1e-4)
    assert column("run", "train/generator/loss") == pytest.approx(generator_losses, rel=1e-4)
    torch.testing.assert_close(weights("run"), model.state_dict(), rtol=0, atol=1e-4)


def test_byol_equals_a_plain_loop(cli):
    # Adam, or a high rate with batches this small, would magnify the rounding.
    plain = ("optimizer=sgd", "optimizer.lr=0.002", "lr=constant", "task.momentum=0.9")
    cli("train", *short("byol", *plain), "hydra.run.dir=run")
    built = evenstep.build(*short("byol", *plain))
    model, losses = built.model.train(), []
    student = torch.nn.Sequential(model.features, model.pool, model.projector)
    groups = [
        {"params": student.parameters()},
        {"params": model.predictor.parameters(), "lr": 0.02},
    ]
    optimizer = torch.optim.SGD(groups, 0.002, 0.9, weight_decay=5e-4, nesterov=True)
    for step in range(1, STEPS + 1):
        first, second = built.batch(step)
        assert not torch.equal(first, second)
        loss = 0
        for pair in zip(first.split(4), second.split(4), strict=True):  # BatchNorm's batches
            p, q = normalize(model.predictor(student(torch.cat(pair)))).chunk(2)
            y, z = normalize(model.teacher(torch.cat(pair))).detach().chunk(2)
            loss += ((p - z).square().sum() + (q - y).square().sum()) / 2 / 8
        losses.append(descend(optimizer, loss))
        kept = 1 - 0.1 * (1 + math.cos(math.pi * step / STEPS)) / 2
        for old, new in zip(model.teacher.parameters(), student.parameters(), strict=True):
            old.data = kept * old.data + (1 - kept) * new.data
    assert column("run", "train/loss") == pytest.approx(losses, rel=1e-4)
    torch.testing.assert_close(weights("run"), model.state_dict(), rtol=1e-3, atol=2e-5)


def test_masks_move_with_their_images():
    built = evenstep.build(*short("segmentation", "sampler=sequential", "batch_size=16"))
    images, masks = built.batch(1)
    pixels = (255 * (images[:, 0] * 0.25 + 0.2)).round()
    assert pixels[masks > 0].min() > 24 and pixels[masks == 0].max() < 48
    assert not torch.equal(masks, torch.stack([built.train[record][1] for record in range(16)]))


def test_boxes_move_with_their_images():
    built = evenstep.build(*short("detection", "sampler=sequential", "batch_size=16"))
    flipped = 0
    for record, (image, target) in enumerate(zip(*built.batch(1), strict=True)):
        original, owners, _ = Scenes("fit", 16).compose(record)
        if not torch.equal((255 * (image * 0.25 + 0.2)).round().byte(), original):
            owners, flipped = owners.flip(1), flipped + 1
        for number, box in enumerate(target["boxes"].tolist(), 1):
            ys, xs = torch.where(owners == number)
            assert box == [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
    assert 0 < flipped < 16


def test_miou_averages_the_classes_that_occur():
    runs.recipe("segmentation")
    from evenstep_lab.segmentation import Segmentation

    confusion = torch.tensor([[6, 2, 0], [1, 3, 0], [0, 0, 0]])
    expected = {"miou": (6 / 9 + 3 / 6) / 2, "pixel_accuracy": 9 / 12}
    assert Segmentation().metrics({"confusion": confusion}) == pytest.approx(expected)


def test_the_frechet_distance_of_a_shifted_and_stretched_copy():
    points = torch.randn(50, 3, generator=torch.Generator().manual_seed(0))
    points -= points.mean(0)
    expected = 3 * 0.5**2 + (3 - 1) ** 2 * float(points.var(0).sum())
    assert frechet_distance(points, 3 * points + 0.5) == pytest.approx(expected, rel=1e-5)
