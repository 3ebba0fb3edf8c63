"""Augmentations for small images of one size, applied a micro-batch at a time."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional

from evenstep.augment.base import Augment, Place, by_position, draws
from evenstep.augment.companions import refuse_companions
from evenstep.augment.when import When
from evenstep.errors import UserError, require_at_least
from evenstep.rng import Ints
from evenstep.sources.images import image_tensor, input_of, with_input

_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


class Normalize(Augment):
    """Converts images to floats from 0 to 1, and normalizes each channel.

    Args:
        mean: The mean to subtract, one value or one per channel. None uses ImageNet's.
        std: The standard deviation to divide by, in the same form. None uses ImageNet's.
    """

    per_record = False  # `record` only turns other images into tensors
    scales_images = True
    when: When | None = None  # when `distort` is applied

    def __init__(self, mean: list[float] | None = None, std: list[float] | None = None) -> None:
        if std is not None and not all(value > 0 for value in std):
            raise UserError(f"augment.std={std}, but each value must be above zero.")
        self.statistics = {"mean": mean, "std": std}
        self._on_device: list[torch.Tensor] = []
        self._scaling: np.ndarray | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_on_device": []}  # a spawned worker must get no CUDA tensor

    def record(self, item: Any, place: Place) -> Any:
        return with_input(item, image_tensor(input_of(item)))

    def batch(self, batch: Any, place: Place) -> Any:
        images = input_of(batch)
        if images.ndim != 4:  # gathered from arrays, so `record` has not seen them
            images = torch.stack([image_tensor(image) for image in images])
        is_own = images.dtype == torch.uint8  # the floats are then a copy, to change in place
        images = images.float().mul_(1 / 255) if is_own else images.float()
        if place.training:
            images = self._distort_where_active(images, place)
        mean, std = self.mean_and_std(images.shape[1], images.device)
        in_place = is_own and type(self).distort is Normalize.distort
        return with_input(batch, (images.sub_(mean) if in_place else images - mean).mul_(1 / std))

    def denormalize(self, images: torch.Tensor) -> torch.Tensor:
        mean, std = self.mean_and_std(images.shape[1], images.device)
        return images * std + mean

    def mean_and_std(self, channels: int, device: torch.device) -> list[torch.Tensor]:
        if not self._on_device or self._on_device[0].device != device:
            self._on_device = [
                self._per_channel(name, channels, device) for name in ("mean", "std")
            ]
        return self._on_device

    def scaling(self, channels: int) -> np.ndarray:
        """Each channel's mean and 1/std, for a loader that normalizes as `batch` does."""
        if self._scaling is None:
            mean, std = self.mean_and_std(channels, torch.device("cpu"))
            self._scaling = np.stack([each.flatten().expand(channels) for each in (mean, 1 / std)])
        return self._scaling

    def moves(self, place: Place) -> Ints:
        """One row per record: the crop's vertical and horizontal offset, and 1 if flipped."""
        return np.zeros((len(place.positions), 3), np.int64)

    def distort(self, images: torch.Tensor, place: Place) -> torch.Tensor:
        """Override this to augment a training micro-batch of NCHW floats from 0 to 1."""
        return images

    def _distort_where_active(self, images: torch.Tensor, place: Place) -> torch.Tensor:
        active = None if self.when is None else self.when.active(place)
        if active is None:
            return self.distort(images, place)
        if not active.any():
            return images
        mask = torch.from_numpy(active).to(images.device, non_blocking=True).view(-1, 1, 1, 1)
        return torch.where(mask, self.distort(images.clone(), place), images)

    def _per_channel(self, name: str, channels: int, device: torch.device) -> torch.Tensor:
        values = self.statistics[name]
        if values is None:
            values = _IMAGENET[name] if channels == 3 else [sum(_IMAGENET[name]) / 3]
        if len(values) not in (1, channels):
            raise UserError(
                f"augment.{name} has {len(values)} values, but the images have {channels} "
                "channel(s).\nGive one value, or one for each channel."
            )
        return torch.tensor(values, dtype=torch.float32, device=device).view(-1, 1, 1)


class CropFlip(Normalize):
    """A padded random crop and a random horizontal flip, then normalization.

    Args:
        padding: Black pixels added on each side before cropping back to the original size.
        flip: Whether to flip each image with probability 0.5.
        mean: The mean to subtract, one value or one per channel. None uses ImageNet's.
        std: The standard deviation to divide by, in the same form. None uses ImageNet's.
        when: The part of the run in which to crop and flip. None means the whole run.
    """

    def __init__(
        self,
        padding: int = 4,
        flip: bool = True,
        mean: list[float] | None = None,
        std: list[float] | None = None,
        when: When | None = None,
    ) -> None:
        super().__init__(mean, std)
        require_at_least("augment.padding", padding, 0)
        self.padding, self.flip, self.when = padding, flip, when

    def batch(self, batch: Any, place: Place) -> Any:
        if place.training and (self.padding or self.flip):
            refuse_companions(batch, self)
        return super().batch(batch, place)

    def moves(self, place: Place) -> Ints:
        if not place.training:
            return super().moves(place)
        moves = by_position(_moves, place.positions, place.seed, self.padding, self.flip)
        active = None if self.when is None else self.when.active(place)
        return moves if active is None else moves * active[:, None]

    def distort(self, images: torch.Tensor, place: Place) -> torch.Tensor:
        count, _, height, width = images.shape
        moves = torch.from_numpy(self.moves(place)).to(images.device, non_blocking=True)
        top, left, flipped = moves[:, 0] + self.padding, moves[:, 1] + self.padding, moves[:, 2]
        padded = functional.pad(images, [self.padding] * 4)
        windows = padded.unfold(2, height, 1).unfold(3, width, 1)
        crops = windows[torch.arange(count, device=images.device), :, top, left]
        return torch.where(flipped.bool().view(-1, 1, 1, 1), crops.flip(3), crops)


def _moves(positions: range, seed: int, padding: int, flip: bool) -> Ints:
    numbers = draws(positions, seed, "crop_flip", 3)
    moves = (numbers * (2 * padding + 1)).astype(np.int64) - padding
    moves[:, 2] = (numbers[:, 2] < 0.5) & flip
    return moves
