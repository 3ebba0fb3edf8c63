"""Object detection with torchvision's FCOS, on the scenes of the segmentation recipe."""

from typing import Any

import torch
from torch import nn
from torchvision import tv_tensors
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOS, FCOSHead
from torchvision.ops import masks_to_boxes
from torchvision.utils import draw_bounding_boxes, make_grid

from evenstep.errors import missing_extra
from evenstep.training import from_mean

from evenstep_lab.datasets import FASHION_CLASSES
from evenstep_lab.scenes import COLOURS, SIDE, Scenes, block


class BoxScenes(Scenes):
    """`Scenes`, with a box around what shows of each garment.

    Args:
        split: The part of the sample that the garments come from, `fit`, `val` or `test`.
        size: The number of scenes.
    """

    classes = FASHION_CLASSES

    def __getitem__(self, record: int) -> tuple[torch.Tensor, Any]:
        image, owners, labels = self.compose(record)
        corners = masks_to_boxes(owners == torch.arange(1, len(labels) + 1).view(-1, 1, 1))
        corners[:, 2:] += 1  # a box ends after its last pixel
        boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=(SIDE, SIDE))
        return image, {"boxes": boxes, "labels": labels}


def collate(items: list[Any]) -> tuple[torch.Tensor, list[dict[str, torch.Tensor]]]:
    """Stacks the images, and leaves the targets in a list since their lengths differ.

    Args:
        items: The (image, target) pairs of a micro-batch.
    """
    images, targets = zip(*items, strict=True)
    return torch.stack(images), list(targets)


def tiny_fcos(num_classes: int, width: int = 16) -> nn.Module:
    """FCOS on four convolutions, with one feature map at 1/8 of the resolution.

    Args:
        num_classes: The number of classes. The background is not one.
        width: The first convolution's output channels, a multiple of 8.
    """
    backbone: Any = nn.Sequential(
        block(1, width, 2),
        block(width, 2 * width, 2),
        block(2 * width, 4 * width, 2),
        block(4 * width, 4 * width),
    )
    backbone.out_channels = 4 * width
    return FCOS(
        backbone,
        num_classes,
        min_size=SIDE,
        max_size=SIDE,
        image_mean=[0.0],  # the augmentation has normalized them
        image_std=[1.0],
        anchor_generator=AnchorGenerator(sizes=((8,),), aspect_ratios=((1.0,),)),
        head=FCOSHead(4 * width, 1, num_classes, num_convs=1),
        detections_per_img=10,
    )


class Detection:
    """Trains a torchvision detection model, and reports COCO's mean average precision.

    Args:
        threshold: The lowest score of a box that is drawn. The metrics count all boxes.
    """

    best_metric, best_mode = "val/map", "max"
    mixes_records = True  # torchvision divides by the matches in the whole micro-batch

    def __init__(self, threshold: float = 0.5) -> None:
        try:
            from torchmetrics.detection import MeanAveragePrecision

            self.precision = MeanAveragePrecision()  # raises if pycocotools is missing
        except ImportError as error:
            raise missing_extra("experiment=detection", "detection") from error
        self.threshold = threshold

    def loss(self, model: nn.Module, batch: Any) -> tuple[Any, ...]:
        images, targets = batch
        parts, count = model(list(images), targets), len(images)
        sums = {name: part * count for name, part in parts.items()}
        return *from_mean(torch.stack(list(parts.values())).sum(), count), sums

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        images, targets = batch
        self.precision.update(model(list(images)), targets)
        return {}

    def metrics(self, outputs: dict[str, Any]) -> dict[str, float]:
        scores = self.precision.compute()
        return {name: float(scores[name]) for name in ("map", "map_50")}

    def predict(self, model: nn.Module, batch: Any) -> dict[str, list[Any]]:
        found = model(list(batch[0]))
        return {name: [each[name].tolist() for each in found] for name in found[0]}

    def draw(self, model: nn.Module, batch: Any) -> torch.Tensor:
        """The boxes that it finds, on scenes that are enlarged to make room for the names."""
        images, pictures = batch[0][:8], []
        # Dimmed, so that the names can be read.
        grey = (128 * (images - images.min()) / (images.max() - images.min())).byte().cpu()
        for image, found in zip(grey, model(list(images)), strict=True):
            picture = image.repeat_interleave(3, 1).repeat_interleave(3, 2).expand(3, -1, -1)
            sure = found["scores"] > self.threshold
            if labels := found["labels"][sure].tolist():
                names = [FASHION_CLASSES[label] for label in labels]
                colours = [tuple(COLOURS[label + 1].tolist()) for label in labels]
                boxes = 3 * found["boxes"][sure]
                picture = draw_bounding_boxes(picture, boxes, names, colours)
            pictures.append(picture)
        return make_grid(pictures, 4, pad_value=255)  # several would be shrunk to thumbnails
