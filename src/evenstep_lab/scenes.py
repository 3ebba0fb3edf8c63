"""Scenes that are composed from the sample, for the segmentation and detection recipes."""

from typing import Any

import numpy as np
import torch
from torch import nn

from evenstep_lab.datasets import FASHION_CLASSES, SampleSplit, fashion_sample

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
        split: The part of the sample that the garments come from, `fit`, `val` or `test`.
        size: The number of scenes.
    """

    classes: tuple[str, ...] = ("background", *FASHION_CLASSES)

    def __init__(self, split: SampleSplit, size: int) -> None:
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
