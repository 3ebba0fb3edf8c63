"""Turns tensors into pictures, and pictures into a grid."""

import io
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from evenstep.augment import Augment
from evenstep.errors import UserError
from evenstep.sources.images import input_of
from evenstep.storage import replacing

MOST_IMAGES = 256
_IMAGES_ON_A_RUNS_PAGE = 24
_SIDE, _GAP, _LINE = 112, 6, 16


def as_pictures(batch: Any, augment: Augment, most: int = MOST_IMAGES) -> list[Image.Image]:
    """Undoes the normalization. A batch that holds no images gives none."""
    try:
        images = input_of(batch)
    except (UserError, IndexError):
        return []
    if not (isinstance(images, torch.Tensor) and images.ndim == 4 and images.shape[1] in (1, 3)):
        return []
    return _pictures(augment.denormalize(images[:most].detach().float()))


def as_image(value: Any, name: str) -> Image.Image:
    """One image as it is, and several as a grid. Floats outside 0 to 1 are stretched to fit."""
    if isinstance(value, Image.Image):
        return value if value.mode in ("L", "RGB", "RGBA", "P") else value.convert("RGB")
    if isinstance(value, list | tuple):
        return grid([as_image(each, name) for each in value], [])
    images = torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
    if isinstance(images, torch.Tensor) and images.ndim in (2, 3, 4) and images.numel():
        is_one = images.ndim < 4
        images = images.detach()[(None,) * (4 - images.ndim)]
        if images.shape[1] not in (1, 3, 4) or (isinstance(value, np.ndarray) and value.ndim > 2):
            images = images.movedim(-1, 1) if images.shape[-1] in (1, 3, 4) else images
        if images.shape[1] in (1, 3, 4):
            images = images[:MOST_IMAGES, :3]
            pictures = _pictures(images / 255 if images.dtype == torch.uint8 else images.float())
            return pictures[0] if is_one else grid(pictures, [])
    shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
    raise UserError(
        f"the image {name} is a {type(value).__name__}{shape}.\nGive a PIL image, a figure, or a "
        "tensor or array of HW, CHW or NCHW, with 1 or 3 channels."
    )


def _pictures(images: torch.Tensor) -> list[Image.Image]:
    images = images.nan_to_num(0, 0, 0).cpu()
    if images.min() < -0.01 or images.max() > 1.01:
        images = (images - images.min()) / (images.max() - images.min()).clamp(min=1e-9)
    pixels = (images.clamp(0, 1) * 255).round().byte().expand(-1, 3, -1, -1).permute(0, 2, 3, 1)
    return [Image.fromarray(image.contiguous().numpy()) for image in pixels]


def grid(pictures: list[Image.Image], captions: list[str]) -> Image.Image:
    pictures = pictures[:MOST_IMAGES]
    columns = min(len(pictures), max(8, math.isqrt(len(pictures))))
    below = _LINE * max((each.count("\n") + 1 for each in captions), default=0)
    width, height = _SIDE + _GAP, _SIDE + _GAP + below
    size = columns * width + _GAP, math.ceil(len(pictures) / columns) * height + _GAP
    sheet = Image.new("RGB", size, "white")
    for number, picture in enumerate(pictures):
        left, top = number % columns * width + _GAP, number // columns * height + _GAP
        scale = _SIDE / max(picture.size)
        method = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BILINEAR
        scaled = max(1, round(picture.width * scale)), max(1, round(picture.height * scale))
        sheet.paste(picture.resize(scaled, method), (left, top))
        if number < len(captions):
            strip = Image.new("RGB", (_SIDE, below), "white")  # which cuts a long one off
            ImageDraw.Draw(strip).text(
                (0, 1), captions[number], "black", ImageFont.load_default(11)
            )
            sheet.paste(strip, (left, top + _SIDE))
    return sheet


def draw_grid(pictures: list[Image.Image], captions: list[str], path: Path) -> None:
    grid(pictures, captions).save(content := io.BytesIO(), "PNG", compress_level=3)
    with replacing(path) as file:
        file.write(content.getvalue())


def draw_batch(batch: Any, augment: Augment, path: Path) -> None:
    """For the run's page. A picture that cannot be written does not fail the run."""
    with suppress(OSError):
        if pictures := as_pictures(batch, augment, _IMAGES_ON_A_RUNS_PAGE):
            draw_grid(pictures, [], path)
