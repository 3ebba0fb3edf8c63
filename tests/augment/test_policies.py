"""Policies and erasing, against torchvision's; and what the fast paths must leave unchanged."""

import os
import shlex
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from evenstep import Steps, UserError
from evenstep.augment import Mix, Place, ResizedCrop, Transforms, When
from evenstep.augment.fast_choice import as_resized_crop
from evenstep.augment.policies import Policy, apply
from evenstep.clock import Schedule
from evenstep.loaders import Threads, in_workers
from evenstep.sources import image_folder
from support.files import class_folders, encoded, photo, put
from support.runs import assert_same_run, summary
from toys.own import StopAt, node
from toys.ranks import own_on_ranks

THEIRS = {"trivial_wide": v2.TrivialAugmentWide, "randaugment": v2.RandAugment}


def at(start, count=1):
    return Place(0, range(start, start + count), start, True)


def load(dataset, augment, loader, workers=2, length="2epochs"):
    steps = Steps(dataset, 6, length, augment=augment, loader=loader, workers=workers)
    return [torch.cat(column) for column in zip(*steps, strict=True)]


@pytest.mark.parametrize("name", THEIRS)
def test_each_operation_and_strength_is_as_frequent_as_torchvisions_and_has_its_pixels(name):
    image, theirs, results = photo(0, (41, 41)), Counter(), {}

    class Watched(THEIRS[name]):
        def _apply_image_or_video_transform(self, inputs, operation, strength, **options):
            theirs[key := (operation, strength)] += 1
            if key not in results:
                real = super()._apply_image_or_video_transform
                results[key] = real(image, operation, strength, **options)
            return inputs

    torch.manual_seed(0)
    watched, policy = Watched(), Policy(name, 2, 9, "nearest")
    for _ in range(12_000):
        watched(image)
    ours = Counter(each for n in range(12_000) for each in policy.draw(41, at(n)))
    assert ours.total() == theirs.total() and ours.keys() == theirs.keys()
    chi_square = sum((ours[key] - theirs[key]) ** 2 / (ours[key] + theirs[key]) for key in ours)
    assert chi_square < len(ours) + 4 * (2 * len(ours)) ** 0.5
    for key, expected in results.items():
        different = np.asarray(apply(image, *key, Image.Resampling.NEAREST)) != np.asarray(expected)
        # A shear's tangent is rounded another way, which can move a row by one pixel.
        assert different.mean() <= (0.05 if "Shear" in key[0] else 0), key


def test_erased_rectangles_are_as_frequent_and_as_large_as_torchvisions():
    torch.manual_seed(0)
    ours = torch.ones(4000, 1, 40, 60)
    theirs = torch.stack(list(map(v2.RandomErasing(0.4), ours)))
    ResizedCrop(erasing=0.4).erase(ours, at(0, 4000))

    def measures(images):
        erased = images[:, 0] == 0
        rows, columns = erased.any(2).float(), erased.any(1).float()
        return torch.cat([rows.amax(1).mean()[None], rows.mean(0), columns.mean(0)])

    torch.testing.assert_close(measures(ours), measures(theirs), rtol=0, atol=0.03)


@pytest.mark.parametrize("policy", THEIRS)
def test_threads_and_workers_give_the_same_batches_with_everything_on(policy):
    dataset = image_folder(str(class_folders("photos", size=(60, 145))))
    when = When(Schedule("by_dataset", "2epochs").resolve(6, 18), until="5batches")
    base = ResizedCrop(32, policy=policy, erasing=0.5, when=when)
    augment = Mix(base, 3, mixup_alpha=1, cutmix_alpha=1)
    expected = load(dataset, augment, in_workers, 0)
    for loader, workers in ((Threads, 1), (Threads, 3), (in_workers, 2)):
        torch.testing.assert_close(
            load(dataset, augment, loader, workers), expected, rtol=0, atol=0
        )

    def cached(feed, workers):
        return Threads(feed, workers=workers, cache=60)

    torch.testing.assert_close(load(dataset, augment, cached), expected, rtol=0, atol=0)
    plain, _ = load(dataset, ResizedCrop(32, when=when), Threads)
    changed = (load(dataset, base, Threads)[0] != plain).flatten(1).any(1)
    assert changed[:30].sum() > 22 and not changed[30:].any()


@pytest.mark.slow
def test_a_run_with_a_policy_has_the_same_bits_on_two_ranks_and_resumed(cli):
    class_folders("photos")
    callbacks = f"+callbacks.stop={{_target_:{node(StopAt)['_target_']},step:3}}"
    run = "dataset=image_folder dataset.root=photos augment=imagenet_trivial augment.size=16"
    run += f" batch_size=6 micro_batch_size=3 exact=true schedule.length=3epochs {callbacks}"
    own_on_ranks(2, dict.fromkeys(("two", "broken", "broken+"), (*run.split(), "launch=cpu")))
    cli("train", *run.split(), "launch=cpu", "loader.workers=3", "hydra.run.dir=one")
    assert_same_run("broken", "two")
    assert summary("one")["weights_hash"] == summary("two")["weights_hash"]


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="counts threads in /proc")
def test_loader_threads_start_no_threads_and_the_model_keeps_its_own():
    dataset = image_folder(str(class_folders("photos", each=16, size=(400, 400))))
    usual, most = torch.get_num_threads(), 0
    torch.set_num_threads(8)
    try:
        before = len(os.listdir("/proc/self/task"))  # noqa: PTH208
        options = {"augment": ResizedCrop(), "loader": Threads, "workers": 8}
        for images, _ in Steps(dataset, 48, "5batches", **options):
            images.exp().sum()
            most = max(most, len(os.listdir("/proc/self/task")))  # noqa: PTH208
            assert torch.get_num_threads() == 8
    finally:
        torch.set_num_threads(usual)
    assert 4 <= most - before <= 16


class Plain(Transforms):
    """A subclass gets images that Pillow has decoded whole."""


@pytest.mark.parametrize("first", [v2.RandomResizedCrop(24), v2.Resize((24, 24))])
def test_a_list_of_transforms_gets_pillows_pixels_from_every_kind_of_file(first):
    class_folders("photos", each=2, size=(131, 97))
    image, turned = photo(1, (90, 150)), Image.Exif()
    turned[0x0112] = 6
    kinds = [{"progressive": True}, {"subsampling": 0}, {"subsampling": 1}, {"exif": turned}]
    files = [encoded(image, **each) for each in kinds]
    files += [encoded(image.convert("L")), encoded(image.convert("CMYK")), encoded(image, "PNG")]
    for number, content in enumerate(files):
        put(f"photos/cat/kind{number}.jpg", content)
    steps = [first, v2.RandomHorizontalFlip(), v2.TrivialAugmentWide()]
    dataset = image_folder("photos")
    ours, theirs = (load(dataset, k(steps), in_workers, 0, "9epochs") for k in (Transforms, Plain))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_the_plan_gives_the_keys_for_a_list_that_the_fast_path_covers(cli):
    class_folders("photos")
    names = ("RandomResizedCrop,size:32", "RandomHorizontalFlip", "RandAugment,magnitude:5")
    listed = ",".join(f"{{_target_:torchvision.transforms.v2.{each}}}" for each in names)
    base = "plan", "dataset=image_folder", "dataset.root=photos", "batch_size=6"
    printed = cli(*base, "augment=transforms", f"augment.train=[{listed}]").out
    keys = shlex.split(printed.partition("with other draws, as: ")[2].splitlines()[0])
    assert "augment.policy_magnitude=5" in keys
    assert "threads (" in cli(*base, *keys).out
    crop = v2.RandomResizedCrop(32)
    for other in (v2.ColorJitter(0.1), v2.RandomHorizontalFlip(0.1), v2.RandomErasing()):
        assert as_resized_crop([crop, other]) is None


@pytest.mark.parametrize(
    "options", [{"policy": "auto"}, {"erasing": 2}, {"policy": "trivial_wide", "policy_ops": 3}]
)
def test_bad_keys_are_named(options):
    with pytest.raises(UserError, match=f"augment.{[*options][-1]}"):
        ResizedCrop(**options)
