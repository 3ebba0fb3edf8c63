"""Augmentations of your own. Draw from `place`, and they are the same on any ranks and loader."""

import torch

from evenstep.augment import CropFlip, Place, When


class Cutout(CropFlip):
    """`crop_flip`, and then a black square at a random place."""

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
