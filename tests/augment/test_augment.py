import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from evenstep import Steps
from evenstep.augment import CropFlip, Mix, Normalize, Place, Ramp, ResizedCrop, Transforms, When
from evenstep.clock import Schedule
from evenstep.sources import ArrayDataset

PLAN = Schedule("by_records", "4epochs", records_per_epoch=1000).resolve(10, None)
UNIT = {"mean": [0.0], "std": [1.0]}


@pytest.mark.parametrize("alphas", [(1, 0), (0, 1)])
def test_a_mixed_label_is_the_share_of_each_image_in_the_mixed_one(alphas):
    images = torch.eye(3)[:, :, None, None].expand(3, 3, 16, 16)  # class n is pure colour n
    mix, shares = Mix(Normalize(**UNIT), 3, *alphas), set()
    for start in range(0, 30, 3):
        mixed, labels = mix.batch(
            [images, torch.arange(3)], Place(0, range(start, start + 3), start, True)
        )
        torch.testing.assert_close(mixed.mean((2, 3)), labels)
        shares.add(labels[0, 0].item())
    assert len(shares) > 5
    assert mix.batch([images, torch.arange(3)], Place(0, range(3), 0, False))[1].tolist() == [
        0,
        1,
        2,
    ]


def test_an_augmentation_can_ramp_up_and_stop_for_the_last_epoch():
    when = When(PLAN, ramp="2epochs", off_for_last="1epoch")
    shares = when.active(Place(0, range(4000), 0, True)).reshape(4, 1000).mean(1)
    assert shares == pytest.approx([0.25, 0.75, 1, 0], abs=0.04) and shares[2] - shares[3] == 1


def test_a_strength_follows_each_records_own_position():
    ramp = Ramp(
        PLAN,
        lambda value: lambda image: torch.full_like(image, value),
        "value",
        0,
        200,
        "200records",
    )
    dataset = ArrayDataset(np.zeros((7, 4, 4), np.uint8), np.zeros(7, int))
    steps = Steps(
        dataset, 10, "30batches", augment=Transforms([ramp], mean=[0], std=[1 / 255]), workers=2
    )
    strengths = torch.cat([images[:, 0, 0, 0] for images, _ in steps]).round().tolist()
    assert strengths == [*range(200), *[200] * 100]


def test_torchvisions_transforms_draw_for_each_record_alike_in_any_worker():
    dataset = ArrayDataset(np.arange(64, dtype=np.uint8).reshape(1, 8, 8), [0])
    augment = Transforms([v2.RandomCrop(4), v2.RandomHorizontalFlip()])
    inline, in_workers = (
        next(iter(Steps(dataset, 16, "1batch", augment=augment, workers=n)))[0] for n in (0, 2)
    )
    assert torch.equal(inline, in_workers) and len(inline.unique(dim=0)) > 8


def test_resized_crops_are_distributed_as_torchvisions():
    crop, image = ResizedCrop(), torch.zeros(3, 375, 500)
    ours = np.array(
        [crop.window(375, 500, Place(0, range(n, n + 1), 0, True))[:4] for n in range(3000)]
    )
    torch.manual_seed(0)
    draw = v2.RandomResizedCrop.get_params
    theirs = np.array([draw(image, [0.08, 1.0], [3 / 4, 4 / 3]) for _ in range(3000)])
    assert ours.mean(0) == pytest.approx(theirs.mean(0), abs=6)
    assert ours.std(0) == pytest.approx(theirs.std(0), abs=6)


def test_validation_images_are_only_normalized():
    images = torch.rand(2, 1, 6, 6)
    result = CropFlip(mean=[0.5], std=[2.0]).batch(images, Place(0, range(2), 0, False))
    torch.testing.assert_close(result, (images - 0.5) / 2)
