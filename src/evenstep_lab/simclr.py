"""SimCLR: learns features without labels, by telling an image's other view from all the rest."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from evenstep_lab.byol import NeighbourProbe, projection_head
from evenstep_lab.models import SmallCNN


class Encoder(nn.Module):
    """The features of `SmallCNN` under the same name, so that one can start from these weights.

    Args:
        width: The first convolution's output channels.
        projection: The length of the vectors that the loss compares.
    """

    def __init__(self, width: int = 16, projection: int = 64) -> None:
        super().__init__()
        self.features = SmallCNN(1, channels=1, width=width).features
        self.projector = projection_head(3 * 3 * 4 * width, projection)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return functional.avg_pool2d(self.features(images), 3, 2).flatten(1)  # 7x7 becomes 3x3


class SimCLR(NeighbourProbe):
    """The NT-Xent loss, with every other view in the whole batch as a negative.

    Args:
        temperature: What the cosines are divided by.
    """

    def __init__(self, temperature: float = 0.2) -> None:
        self.temperature = temperature

    def encode(self, model: Any, batch: Any) -> dict[str, torch.Tensor]:
        projected = functional.normalize(model.projector(model(torch.cat(batch))).float())
        first, second = projected.chunk(2)
        return {"first": first, "second": second}

    def batch_loss(self, model: nn.Module, encoded: Any) -> tuple[torch.Tensor, int]:
        views = torch.cat([encoded["first"], encoded["second"]])
        logits = (views @ views.T / self.temperature).fill_diagonal_(-torch.inf)
        partners = torch.arange(len(views), device=views.device).roll(len(views) // 2)
        return functional.cross_entropy(logits, partners, reduction="sum"), len(views)
