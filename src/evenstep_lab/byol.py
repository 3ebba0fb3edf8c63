"""BYOL: learns features without labels, by predicting a slow teacher's output for another view."""

import copy
import math
from typing import Any

import torch
from PIL import Image
from torch import nn
from torch.nn import functional

from evenstep.augment import Normalize, Place
from evenstep.training import Context

from evenstep_lab.models import SmallCNN


class TwoViews(Normalize):
    """Turns a training batch into two views of it, cropped, flipped and shaded at random.

    Args:
        smallest: The shortest side of a crop, as a fraction of the image's.
        mean: The mean to subtract, one value or one per channel. None uses ImageNet's.
        std: The standard deviation to divide by, in the same form. None uses ImageNet's.
    """

    def __init__(
        self, smallest: float = 0.7, mean: list[float] | None = None, std: list[float] | None = None
    ) -> None:
        super().__init__(mean, std)
        self.smallest = smallest

    def batch(self, batch: Any, place: Place) -> Any:
        if not place.training:
            return super().batch(batch, place)
        views = [self.view(batch[0], place, name) for name in ("first view", "second view")]
        return tuple(super(TwoViews, self).batch(view, place) for view in views)

    def view(self, images: torch.Tensor, place: Place, name: str) -> torch.Tensor:
        images = images / 255
        draws = torch.from_numpy(place.uniform(name, 7)).to(images)
        sides = self.smallest + (1 - self.smallest) * draws[:, :2]
        centres = (2 * draws[:, 2:4] - 1) * (1 - sides)
        sides[:, 0] *= torch.where(draws[:, 4] < 0.5, -1, 1)
        crops = torch.cat([sides.diag_embed(), centres[..., None]], 2)
        grid = functional.affine_grid(crops, list(images.shape), align_corners=False)
        images = functional.grid_sample(images, grid, align_corners=False)
        gain, gamma = (0.5 + draws[:, 5:]).T[..., None, None, None]
        return (255 * (gain * images**gamma).clamp(0, 1)).round().byte()


def projection_head(inputs: int, outputs: int) -> nn.Module:
    hidden = [nn.Linear(inputs, 256, bias=False), nn.BatchNorm1d(256), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(256, outputs))


class StudentAndTeacher(nn.Module):
    """The features of `SmallCNN` under the same name, so that one can start from these weights.

    Args:
        width: The first convolution's output channels.
        projection: The length of the vectors that the loss compares.
    """

    def __init__(self, width: int = 16, projection: int = 64) -> None:
        super().__init__()
        self.features = SmallCNN(1, channels=1, width=width).features
        self.pool = nn.Sequential(nn.AvgPool2d(3, 2), nn.Flatten())  # 7x7 becomes 3x3
        self.projector = projection_head(3 * 3 * 4 * width, projection)
        self.predictor = projection_head(projection, projection)
        self.teacher = copy.deepcopy(self.student()).requires_grad_(False)

    def student(self) -> nn.Module:
        """The parts that the teacher follows."""
        return nn.Sequential(self.features, self.pool, self.projector)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.pool(self.features(images))


class NeighbourProbe:
    """Scores features by a vote of each validation image's nearest neighbours on its class."""

    best_metric, best_mode = "val/knn_accuracy", "max"
    neighbours = 10

    def predict(self, model: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
        return {"embedding": functional.normalize(model(batch[0]).float())}

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
        return {**self.predict(model, batch), "image": batch[0], "label": batch[1]}

    def metrics(self, outputs: dict[str, torch.Tensor]) -> dict[str, Any]:
        """The vote's accuracy, and a picture with an image and its neighbours in each row."""
        embeddings, images, labels = outputs["embedding"], outputs["image"], outputs["label"]
        similarity = (embeddings @ embeddings.T).fill_diagonal_(-torch.inf)
        nearest = similarity.topk(min(self.neighbours, len(labels) - 1)).indices
        votes = functional.one_hot(labels[nearest]).sum(1).argmax(1)
        rows = torch.cat([images[:12], images[nearest[:12], 0]], 1)
        sheet = rows.transpose(1, 2).flatten(2).flatten(0, 1)
        sheet = 255 * (sheet - sheet.min()) / (sheet.max() - sheet.min())
        return {
            "knn_accuracy": float((votes == labels).float().mean()),
            "neighbours": Image.fromarray(sheet.byte().cpu().numpy()),
        }


class BYOL(NeighbourProbe):
    """BYOL's loss and its teacher's update. Reports the accuracy of a nearest-neighbour vote.

    Args:
        momentum: The share of itself that the teacher keeps at first. It rises to 1 on a cosine.
        neighbours: How many of the other validation images vote on an image's class.
    """

    def __init__(self, momentum: float = 0.9, neighbours: int = 10) -> None:
        self.momentum, self.neighbours = momentum, neighbours

    def loss(self, model: Any, batch: Any) -> tuple[torch.Tensor, int]:
        views = torch.cat(batch)
        guesses = model.predictor(model.projector(model(views)))
        targets = model.teacher(views).roll(len(batch[0]), 0)  # those of the other view
        return (1 - functional.cosine_similarity(guesses, targets)).sum(), len(batch[0])

    @torch.no_grad()
    def after_step(self, context: Context) -> None:
        model: Any = context.model
        share = (1 - self.momentum) * (1 + math.cos(math.pi * context.progress)) / 2
        pairs = zip(model.teacher.parameters(), model.student().parameters(), strict=True)
        for teacher, student in pairs:
            teacher.lerp_(student, share)
