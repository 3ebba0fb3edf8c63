"""TrivialAugmentWide and RandAugment: torchvision's operations and strengths, run by Pillow."""

from collections.abc import Callable
from functools import cache

import torch
from PIL import Image, ImageEnhance, ImageOps

from evenstep.augment.base import Place
from evenstep.errors import UserError

LEVELS = 31
_RESAMPLING = {"nearest": Image.Resampling.NEAREST, "bilinear": Image.Resampling.BILINEAR}
_ENHANCERS = ("Brightness", "Color", "Contrast", "Sharpness")
_SIGNED = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate", *_ENHANCERS)
OPERATIONS = ("Identity", *_SIGNED, "Posterize", "Solarize", "AutoContrast", "Equalize")


class Policy:
    """`trivial_wide` is one operation at any strength, and `randaugment` several at one."""

    def __init__(self, name: str, operations: int, magnitude: int, interpolation: str) -> None:
        if name not in ("trivial_wide", "randaugment"):
            raise UserError(f"augment.policy={name}. Use trivial_wide, randaugment or null.")
        if interpolation not in _RESAMPLING:
            raise UserError(
                f"augment.policy_interpolation={interpolation}. Use nearest or bilinear."
            )
        if operations not in range(1, 101):
            raise UserError(f"augment.policy_ops={operations}, but it must be from 1 to 100.")
        if magnitude not in range(LEVELS):
            raise UserError(
                f"augment.policy_magnitude={magnitude}, but it must be a whole number up to 30."
            )
        self.is_wide, self.resampling = name == "trivial_wide", _RESAMPLING[interpolation]
        self.count, self.magnitude = 1 if self.is_wide else int(operations), int(magnitude)

    def __call__(self, image: Image.Image, place: Place) -> Image.Image:
        for name, strength in self.draw(image.width, place):
            image = apply(image, name, strength, self.resampling)
        return image

    def draw(self, side: int, place: Place) -> list[tuple[str, float]]:
        drawn = []
        for which, how_much, sign in (
            place.uniform("policy", 3 * self.count).reshape(-1, 3).tolist()
        ):
            name = OPERATIONS[int(which * len(OPERATIONS))]
            level = int(how_much * LEVELS) if self.is_wide else self.magnitude
            strength = _strengths(self.is_wide, side)[name][level]
            drawn.append((name, -strength if name in _SIGNED and sign < 0.5 else strength))
        return drawn


@cache
def _strengths(is_wide: bool, side: int) -> dict[str, list[float]]:
    shear, shift, degrees, factor, bits = (
        (0.99, 32, 135, 0.99, 6) if is_wide else (0.3, 150 / 331 * side, 30, 0.9, 4)
    )
    most = {"ShearX": shear, "ShearY": shear, "TranslateX": shift, "TranslateY": shift}
    most |= {"Rotate": degrees} | dict.fromkeys(_ENHANCERS, factor)
    found = {name: torch.linspace(0, most.get(name, 0), LEVELS) for name in OPERATIONS}
    found["Posterize"] = (8 - torch.arange(LEVELS) / ((LEVELS - 1) / bits)).round()
    found["Solarize"] = torch.linspace(1, 0, LEVELS)
    return {name: values.tolist() for name, values in found.items()}


def apply(
    image: Image.Image, name: str, strength: float, resampling: Image.Resampling
) -> Image.Image:
    def affine(*matrix: float) -> Image.Image:
        return image.transform(image.size, Image.Transform.AFFINE, matrix, resampling)

    if name in _ENHANCERS:
        return getattr(ImageEnhance, name)(image).enhance(1 + strength)
    operations: dict[str, Callable[[], Image.Image]] = {
        "Identity": lambda: image,
        "ShearX": lambda: affine(1, strength, 0, 0, 1, 0),
        "ShearY": lambda: affine(1, 0, 0, strength, 1, 0),
        "TranslateX": lambda: affine(1, 0, -int(strength), 0, 1, 0),
        "TranslateY": lambda: affine(1, 0, 0, 0, 1, -int(strength)),
        "Rotate": lambda: image.rotate(strength, resampling),
        "Posterize": lambda: ImageOps.posterize(image, int(strength)),
        "Solarize": lambda: ImageOps.solarize(image, 255 * strength),  # type: ignore[arg-type]
        "AutoContrast": lambda: ImageOps.autocontrast(image),
        "Equalize": lambda: ImageOps.equalize(image),
    }
    return operations[name]()
