"""The ImageNet recipe, for photos of any size."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.nn import functional

from evenstep.augment.base import Place
from evenstep.augment.companions import refuse_companions
from evenstep.augment.crop_flip import Normalize
from evenstep.augment.policies import Policy
from evenstep.augment.when import When, is_on
from evenstep.clock.durations import DurationText, parse_duration
from evenstep.clock.plan import Plan
from evenstep.errors import UserError, require_at_least, require_at_most
from evenstep.sources.images import image_tensor, input_of, with_input

_ATTEMPTS = 10
_SIZE_INCREMENT = 16
_ERASED_AREA, _ERASED_RATIO = (0.02, 0.33), (1 / 3.3, 1 / 0.3)


class Window(NamedTuple):
    top: int
    left: int
    height: int
    width: int
    flipped: bool = False


class ResizedCrop(Normalize):
    """A random resized crop and flip for training, a centre crop for validation; then normalizes.

    Args:
        size: The height and width of the output, in pixels.
        scale: The range of the crop's area, as fractions of the image's area.
        ratio: The range of the crop's aspect ratio, width over height.
        flip: Whether to flip each image horizontally with probability 0.5.
        val_crop: The side of the centre crop, as a fraction of the image's short side.
        mean: The mean to subtract, one value or one per channel. None uses ImageNet's.
        std: The standard deviation to divide by, in the same form. None uses ImageNet's.
        when: The part of the run with random crops. Outside it, training uses the centre crop.
        start_size: For progressive resizing: images grow from this size, 16 pixels at a time.
        full_size_at: The duration after which they have reached `size`.
        plan: The run's plan. Without it, `start_size` has no effect.
        policy: `trivial_wide` or `randaugment`, applied after the flip. None is neither.
        policy_ops: For `randaugment`: how many operations each image gets.
        policy_magnitude: For `randaugment`: their strength, from 0 to 30.
        policy_interpolation: `nearest` or `bilinear`, for the policy's rotations and shears.
        erasing: The probability that a rectangle of the normalized image is set to zero.
        interpolation: `bilinear` or `bicubic`, for resizing the crop.
        val_mode: `center` crops a square. `squash` crops `val_crop` of each side, and distorts it.
    """

    per_record = True
    policy: Policy | None = None
    erasing = 0.0
    interpolation, val_mode = "bilinear", "center"

    def __init__(
        self,
        size: int = 224,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        flip: bool = True,
        val_crop: float = 0.875,
        mean: list[float] | None = None,
        std: list[float] | None = None,
        when: When | None = None,
        start_size: int | None = None,
        full_size_at: DurationText = "75%",
        plan: Plan | None = None,
        policy: str | None = None,
        policy_ops: int = 2,
        policy_magnitude: int = 9,
        policy_interpolation: str = "nearest",
        erasing: float = 0.0,
        interpolation: str = "bilinear",
        val_mode: str = "center",
    ) -> None:
        super().__init__(mean, std)
        if not isinstance(size, int):
            raise UserError(f"augment.size={size}, but crops are square. Set one number.")
        require_at_least("augment.size", size, 1)
        require_at_most("augment.size", size, 8192)
        if interpolation not in ("bilinear", "bicubic"):
            raise UserError(f"augment.interpolation={interpolation}. Set bilinear or bicubic.")
        if val_mode not in ("center", "squash"):
            raise UserError(f"augment.val_mode={val_mode}. Set center or squash.")
        self.interpolation, self.val_mode = interpolation, val_mode
        for name, (least, most) in {"scale": scale, "ratio": ratio}.items():
            if not 0 < least <= most:
                raise UserError(f"augment.{name} must be [least, most], both above zero.")
        if not 0 < val_crop <= 1:
            raise UserError(f"augment.val_crop={val_crop}, but it must be above 0 and at most 1.")
        if not 0 <= erasing <= 1:
            raise UserError(f"augment.erasing={erasing}, but it must be from 0 to 1.")
        if policy != "randaugment" and (policy_ops, policy_magnitude) != (2, 9):
            raise UserError(
                "augment.policy_ops and policy_magnitude need augment.policy=randaugment."
            )
        options = policy_ops, policy_magnitude, policy_interpolation
        self.policy, self.erasing = None if policy is None else Policy(policy, *options), erasing
        self.size, self.scale, self.ratio = size, scale, ratio
        self.flip, self.val_crop, self.crop_when = flip, val_crop, when
        self.start_size, self.grown_at = start_size or size, 0
        if start_size is not None and plan is not None:
            if not 0 < start_size <= size:
                raise UserError(
                    f"augment.start_size={start_size}, but it must be from 1 to {size}."
                )
            self.grown_at = plan.to_position(parse_duration("augment.full_size_at", full_size_at))

    def record(self, item: Any, place: Place) -> Any:
        image = image_tensor(input_of(item))
        refuse_companions(with_input(item, image), self)
        top, left, height, width, flipped = self.window(image.shape[1], image.shape[2], place)
        crop = self.resized(image[:, top : top + height, left : left + width], self.size_at(place))
        if self.has_policy_at(place):
            pixels = self.with_policy(_eight_bits(crop).numpy(), flipped, place)
            crop = torch.from_numpy(pixels.copy())
            return with_input(item, crop if image.dtype == torch.uint8 else crop / 255)
        return with_input(item, torch.flip(crop, [2]) if flipped else crop)

    def batch(self, batch: Any, place: Place) -> Any:
        batch = super().batch(batch, place)
        self.erase(input_of(batch), place)
        return batch

    def resized(self, image: torch.Tensor, size: int) -> torch.Tensor:
        # Permuted so that torch detects an HWC image as channels-last, which resizes much faster.
        is_hwc = image.stride(0) == 1
        batch = image.permute(1, 2, 0)[None].permute(0, 3, 1, 2) if is_hwc else image[None]
        return functional.interpolate(batch, (size, size), mode=self.interpolation, antialias=True)[
            0
        ]

    def has_policy_at(self, place: Place) -> bool:
        return self.policy is not None and is_on(self.crop_when, place)

    def with_policy(self, crop: np.ndarray, flipped: bool, place: Place) -> np.ndarray:
        """Flips a CHW crop of uint8, and applies the policy."""
        assert self.policy is not None
        image = Image.fromarray(crop[0] if len(crop) == 1 else crop.transpose(1, 2, 0))
        image = self.policy(ImageOps.mirror(image) if flipped else image, place)
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)

    def erase(self, images: torch.Tensor | np.ndarray, place: Place) -> None:
        """Random erasing of a normalized batch, in place, with torchvision's ranges."""
        if not (self.erasing and place.training):
            return
        draws = place.uniform("erasing", 3 + 2 * _ATTEMPTS)
        height, width = images.shape[2:]
        for row in np.flatnonzero(draws[:, 2] < self.erasing).tolist():
            is_erased = is_on(self.crop_when, replace(place, positions=place.positions[row:][:1]))
            box = _rectangle(height, width, _ERASED_AREA, _ERASED_RATIO, draws[row].tolist())
            if is_erased and box is not None:
                images[row, :, box.top :, box.left :][:, : box.height, : box.width] = 0

    def size_at(self, place: Place) -> int:
        """The output size. It depends on the step's first position, so a batch has one size."""
        if not place.training or place.batch_start >= self.grown_at:
            return self.size
        grown = (self.size - self.start_size) * place.batch_start // self.grown_at
        return self.start_size + grown // _SIZE_INCREMENT * _SIZE_INCREMENT

    def window(self, height: int, width: int, place: Place) -> Window:
        """The region to crop. It needs no pixels, so a loader can ask before decoding."""
        if not is_on(self.crop_when, place):
            sides = (height, width) if self.val_mode == "squash" else [min(height, width)] * 2
            rows, columns = (max(1, round(side * self.val_crop)) for side in sides)
            return Window((height - rows) // 2, (width - columns) // 2, rows, columns)
        draws = place.uniform("resized_crop", 3 + 2 * _ATTEMPTS)[0].tolist()
        flipped = self.flip and draws[2] < 0.5
        if (found := _rectangle(height, width, self.scale, self.ratio, draws)) is not None:
            return Window(*found[:4], flipped)
        narrowest, widest = self.ratio
        rows = max(1, min(height, round(width / narrowest)))
        columns = max(1, min(width, round(height * widest)))
        return Window((height - rows) // 2, (width - columns) // 2, rows, columns, flipped)


def _rectangle(
    height: int,
    width: int,
    scale: tuple[float, float],
    ratios: tuple[float, float],
    draws: list[float],
) -> Window | None:
    """The first one that fits. `draws` has two for the corner, one spare, and two for each try."""
    (least, most), (narrowest, widest) = scale, ratios
    for area_draw, shape_draw in zip(draws[3::2], draws[4::2], strict=True):
        area = height * width * (least + (most - least) * area_draw)
        ratio = narrowest * (widest / narrowest) ** shape_draw
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = int(draws[0] * (height - rows + 1)), int(draws[1] * (width - columns + 1))
            return Window(top, left, rows, columns)
    return None


def _eight_bits(image: torch.Tensor) -> torch.Tensor:
    is_bytes = image.dtype == torch.uint8
    if len(image) not in (1, 3) or not (is_bytes or (-1e-3 < image.min() <= image.max() < 1.001)):
        raise UserError(
            "augment.policy needs grey or RGB images, as uint8 or from 0 to 1.\n"
            "Remove any normalization from the dataset, or set augment.policy=null."
        )
    return image if is_bytes else (image * 255).round().byte()
