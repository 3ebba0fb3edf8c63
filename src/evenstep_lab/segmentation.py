"""Semantic segmentation of scenes that are composed from the sample."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from evenstep.training import Sum

from evenstep_lab.scenes import COLOURS, block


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
        # On a GPU, reduction="sum" over pixels has no deterministic kernel.
        losses = functional.cross_entropy(model(images), masks, reduction="none")
        return losses.sum(), masks.numel()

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
