"""Your own augmentations. Use `place.uniform`, so that ranks and loaders cannot change them."""

import torch

from evenstep.augment import CropFlip, Place, When


class Cutout(CropFlip):
    """`CropFlip`, followed by a black square at a random location.

    Args:
        size: The side of the square, in pixels.
        padding: Black pixels added on each side before the random crop.
        flip: Whether to flip each image horizontally with probability 0.5.
        mean: The mean to subtract, one value or one per channel. None uses ImageNet's.
        std: The standard deviation to divide by, in the same form. None uses ImageNet's.
        when: The part of the run in which it is active. None means the whole run.
    """

    def __init__(
        self,
        size: int = 8,
        padding: int = 4,
        flip: bool = True,
        mean: list[float] | None = None,
        std: list[float] | None = None,
        when: When | None = None,
    ) -> None:
        super().__init__(padding, flip, mean, std, when)
        self.size = size

    def distort(self, images: torch.Tensor, place: Place) -> torch.Tensor:
        images = super().distort(images, place)
        centres = torch.from_numpy(place.uniform("cutout", 2)).to(images.device, non_blocking=True)

        def covered(axis: int) -> torch.Tensor:
            length = images.shape[2 + axis]
            pixels = torch.arange(length, device=images.device) + 0.5
            return (pixels - centres[:, axis, None] * length).abs() < self.size / 2

        return images.masked_fill(covered(0)[:, None, :, None] & covered(1)[:, None, None, :], 0)
