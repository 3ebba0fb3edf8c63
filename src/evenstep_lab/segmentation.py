"""Semantic segmentation of scenes that are composed from the sample."""

from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from evenstep.training import Sum

from evenstep_lab.datasets import FASHION_CLASSES, Split, fashion_sample

SIDE, ITEM = 64, 28
# Black for the background, and then one for each class.
COLOURS = torch.tensor(
    [
        *([0, 0, 0], [230, 40, 40], [40, 180, 70], [250, 220, 30], [40, 110, 240], [250, 140, 40]),
        *([150, 60, 200], [70, 230, 230], [240, 60, 220], [170, 240, 90], [250, 200, 210]),
    ],
    dtype=torch.uint8,
)


class Scenes:
    """Two or three garments on a noisy 64x64 background, with the class of each pixel.

    Args:
        split: The part of the sample that the garments come from, `train` or `test`.
        size: The number of scenes.
    """

    classes: tuple[str, ...] = ("background", *FASHION_CLASSES)

    def __init__(self, split: Split, size: int) -> None:
        self.sample, self.size = fashion_sample(split), size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, record: int) -> tuple[torch.Tensor, Any]:
        image, owners, labels = self.compose(record)
        return image, torch.cat([labels.new_zeros(1), labels + 1])[owners]

    def compose(self, record: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The image, the garment that shows at each pixel (from 1), and the garments' labels."""
        random = np.random.default_rng(record)  # so that a record is always the same scene
        image = random.integers(0, 48, (SIDE, SIDE), dtype=np.uint8)
        owners = np.zeros((SIDE, SIDE), np.int64)
        garments = random.integers(len(self.sample), size=random.integers(2, 4))
        # Each keeps near a corner of its own, so that they overlap but none is hidden.
        corners = random.permutation([(0, 0), (0, 1), (1, 0), (1, 1)])
        for number, garment in enumerate(garments):
            top, left = abs(corners[number] * (SIDE - ITEM) - random.integers(0, 12, 2))
            window = np.s_[top : top + ITEM, left : left + ITEM]
            pixels = np.asarray(self.sample.x[garment, 0])
            shown = pixels > 24
            image[window][shown], owners[window][shown] = pixels[shown], number + 1
        labels = torch.as_tensor(self.sample.targets[garments]).long()
        return torch.from_numpy(image)[None], torch.from_numpy(owners), labels


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Segmenter(nn.Module):
    """Tells the classes apart at 1/8 of the resolution, and finds the outlines at full resolution.

    Args:
        num_classes: The number of classes, with the background first.
        width: The first convolution's output channels. Later ones have 2 and 4 times as many.
    """

    def __init__(self, num_classes: int, width: int = 16) -> None:
        super().__init__()
        self.fine = block(1, width, 2)
        self.coarse = nn.Sequential(
            block(width, 2 * width, 2),
            block(2 * width, 4 * width, 2),
            block(4 * width, 4 * width),
            block(4 * width, 4 * width),
            nn.Conv2d(4 * width, num_classes, 1),
        )
        self.outline = nn.Sequential(
            block(width, width), nn.Conv2d(width, 4, 1), nn.PixelShuffle(2)
        )
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        fine = self.fine(images)
        logits = functional.interpolate(self.coarse(fine), images.shape[2:], mode="bilinear")
        return torch.cat([logits[:, :1] + 4 * self.outline(fine), logits[:, 1:]], 1)


class Segmentation:
    """Classifies each pixel of (image, mask) pairs, and reports the classes' mean IoU."""

    best_metric, best_mode = "val/miou", "max"

    def loss(self, model: nn.Module, batch: Any) -> tuple[torch.Tensor, int]:
        images, masks = batch
        return functional.cross_entropy(model(images), masks, reduction="sum"), masks.numel()

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Sum]:
        images, masks = batch
        logits = model(images)
        count = logits.shape[1]
        pairs = (masks * count + logits.max(1).indices).flatten()
        return {"confusion": Sum(pairs.bincount(minlength=count**2).view(count, count))}

    def metrics(self, outputs: dict[str, torch.Tensor]) -> dict[str, float]:
        confusion = outputs["confusion"].double()
        hits = confusion.diagonal()
        iou = hits / (confusion.sum(0) + confusion.sum(1) - hits)  # NaN for a class in neither
        return {"miou": float(iou.nanmean()), "pixel_accuracy": float(hits.sum() / confusion.sum())}

    def draw(self, model: nn.Module, batch: Any) -> torch.Tensor:
        """Each scene above its true mask and its predicted one."""
        images, masks = batch[0][:8], batch[1][:8]
        grey = (255 * (images - images.min()) / (images.max() - images.min())).byte().cpu()
        painted = COLOURS[torch.cat([masks, model(images).argmax(1)], 1).cpu()]
        columns = torch.cat([grey.expand(-1, 3, -1, -1), painted.permute(0, 3, 1, 2)], 2)
        return torch.cat(list(columns), 2)  # one picture, since several are shrunk to thumbnails
