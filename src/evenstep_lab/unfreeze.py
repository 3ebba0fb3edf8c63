"""Fine-tuning on a few labels. The schedule of unfreezing is in `conf/experiment/unfreeze.yaml`."""

from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn

from evenstep.errors import require_at_least
from evenstep.sources import ArrayDataset
from evenstep.training import Sum

from evenstep_lab.datasets import FASHION_CLASSES, SampleSplit, fashion_sample
from evenstep_lab.tasks import Classification


def fashion_subset(split: SampleSplit, per_class: int, brightness: float = 1.0) -> ArrayDataset:
    """The sample's first images of each class.

    Args:
        split: `fit`, `val` or `test`.
        per_class: How many images each class keeps.
        brightness: What the pixels are multiplied by, to see how a model takes a shift.
    """
    require_at_least("per_class", per_class, 1)
    whole = fashion_sample(split)
    firsts = [np.flatnonzero(whole.targets == each)[:per_class] for each in set(whole.targets)]
    kept = np.sort(np.concatenate(firsts))
    images = (np.asarray(whole.x[kept]) * brightness).clip(0, 255).astype(np.uint8)
    return ArrayDataset(images, whole.targets[kept], FASHION_CLASSES)


class WithConfusion(Classification):
    """`Classification`, with a picture of each validation set's confusion matrix.

    Args:
        label_smoothing: Label smoothing for the training loss, from 0 to 1.
    """

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        count, (images, labels) = len(FASHION_CLASSES), batch
        pairs = labels * count + model(images).argmax(1)
        return {"pairs": Sum(pairs.bincount(minlength=count**2).view(count, count))}

    def metrics(self, outputs: dict[str, torch.Tensor]) -> dict[str, Any]:
        pairs = outputs["pairs"]
        return {"accuracy": int(pairs.trace()) / int(pairs.sum()), "confusion": self.table(pairs)}

    def table(self, pairs: torch.Tensor, cell: int = 30, margin: int = 90) -> Image.Image:
        """A row for each true class, and a column for each predicted one."""
        picture = Image.new("RGB", (margin + cell * len(pairs), cell * (len(pairs) + 1)), "white")
        pen = ImageDraw.Draw(picture)
        pen.text((4, 10), "true \\ predicted", "black")
        for row, counts in enumerate(pairs.tolist()):
            top = cell * (row + 1)
            pen.text((4, top + 10), f"{row} {FASHION_CLASSES[row]}", "black")
            pen.text((margin + cell * row + 8, 10), str(row), "black")
            for column, count in enumerate(counts):
                left, pale = margin + cell * column, 255 - 220 * count // max(1, sum(counts))
                pen.rectangle((left, top, left + cell, top + cell), (pale, pale, 255))
                pen.text((left + 8, top + 10), str(count or ""), "black" if pale > 140 else "white")
        return picture
