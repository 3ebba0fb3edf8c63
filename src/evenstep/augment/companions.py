"""Masks, boxes and keypoints: the parts of an item that must move when its image moves."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from evenstep.errors import UserError
from evenstep.sources.images import input_of, with_input

_TV_TENSORS = ("Mask", "BoundingBoxes", "KeyPoints")


def is_tv_tensor(value: object) -> bool:
    """By name, since importing torchvision takes seconds."""
    return isinstance(value, torch.Tensor) and type(value).__name__ in _TV_TENSORS


def is_plain_mask(value: object, size: tuple[int, ...]) -> bool:
    """Whether it has the image's height and width, and so is a mask, a depth map or the like."""
    if isinstance(value, Image.Image):
        return value.size[::-1] == size
    if not isinstance(value, np.ndarray | torch.Tensor) or is_tv_tensor(value):
        return False
    return value.shape[-2:] == size or (isinstance(value, np.ndarray) and value.shape[:2] == size)


def beside_image(item: Any) -> Iterator[tuple[str, Any]]:
    """All else that an item or a batch holds, by name."""
    if isinstance(item, Mapping | tuple | list):
        yield from _leaves(with_input(item, None), "item")


def companions(item: Any, image: torch.Tensor) -> list[str]:
    """Their names, in an item with this CHW image, or in a batch with these NCHW images."""
    size = tuple(image.shape[-2:])
    return [
        name
        for name, each in beside_image(item)
        if is_tv_tensor(each) or (is_plain_mask(each, size) and np.ndim(each) >= image.ndim - 1)
    ]


def refuse_companions(item: Any, augment: object) -> None:
    """For the augmentations that move the image alone. The image must be a tensor by now."""
    if found := companions(item, input_of(item)):
        raise UserError(
            f"{type(augment).__name__} would move the image, and leave {found[0]} behind.\n"
            "Use augment=transforms with v2 transforms in augment.train, which moves both. If it "
            "is not a mask, set augment.masks=false there."
        )


def mask_tensor(mask: Any, size: tuple[int, ...]) -> torch.Tensor:
    """With the height and width last. A palette image keeps its indices."""
    tensor = mask if isinstance(mask, torch.Tensor) else torch.from_numpy(np.array(mask))
    return tensor if tensor.shape[-2:] == size else tensor.movedim(-1, 0)


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | tuple | list):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(each, f"{name}[{key!r}]")
    else:
        yield name, value
