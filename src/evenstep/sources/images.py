"""Finds the image in an item or a batch, and turns it into a tensor."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from evenstep.containers import with_entries
from evenstep.errors import UserError
from evenstep.sources.decoding import as_shown

_IMAGE_KEYS = ("image", "img", "pixel_values", "input", "x")


def input_of(item: Any) -> Any:
    """The model's input: a tuple's first element, a dict's image entry, or the item itself."""
    if isinstance(item, Mapping):
        return item[_image_key(item)]
    return item[0] if isinstance(item, tuple | list) else item


def with_input(item: Any, value: Any) -> Any:
    if isinstance(item, Mapping):
        return with_entries(item, {_image_key(item): value})
    return with_entries(item, {0: value}) if isinstance(item, tuple | list) else value


def image_tensor(image: Any) -> torch.Tensor:
    """Converts a PIL image, an HWC array or a CHW tensor to a CHW tensor, without rescaling."""
    if isinstance(image, Image.Image):
        pixels = np.atleast_3d(np.asarray(image if image.mode == "L" else as_shown(image)))
        image = torch.from_numpy(pixels.transpose(2, 0, 1).copy())
    if isinstance(image, np.ndarray) and image.ndim in (2, 3):
        is_hwc = image.ndim == 3 and image.shape[2] <= image.shape[0]
        # An image of 2 rows is not one of 2 channels.
        if is_hwc or (image.ndim == 3 and image.shape[0] == 2 and image.shape[2] in (3, 4)):
            image = image.transpose(2, 0, 1)
        image = torch.from_numpy(image.copy())
    if not isinstance(image, torch.Tensor) or image.ndim not in (2, 3):
        shape = f" of shape {tuple(image.shape)}" if hasattr(image, "shape") else ""
        raise UserError(
            f"the dataset's input is a {type(image).__name__}{shape}, not an image.\n"
            "Use augment=none for other data."
        )
    return image[None] if image.ndim == 2 else image


def _image_key(item: Mapping[str, Any]) -> str:
    for key in _IMAGE_KEYS:
        if key in item:
            return key
    raise UserError(
        f"the dataset's items have the keys {list(item)}, none of which names an image.\n"
        f"Name it one of {', '.join(_IMAGE_KEYS)}, or use augment=none."
    )
