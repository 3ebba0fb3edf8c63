"""Decodes an image file's bytes to RGB, as an image viewer would show it."""

import io
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from evenstep.errors import UserError
from evenstep.refusals import Refusal, refuse

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".avif"),
)
_UNREAD_SUFFIXES = (
    *(".heic", ".heif", ".jxl", ".jp2", ".j2k", ".psd", ".exr", ".hdr", ".tga", ".pbm", ".pnm"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".dcm", ".nii", ".nii.gz"),
)
# Pillow supports more formats, but runs external programs for some of them.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
MOST_PIXELS = Image.MAX_IMAGE_PIXELS or 2**31  # beyond this Pillow warns, and at twice it refuses


class Unreadable(UserError):
    pass


def is_clutter(name: str) -> bool:
    """Whether this is a hidden or system file, as left by notebooks, macOS or network drives."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "__pycache__")


def is_unread_image(name: str) -> bool:
    """Whether this is the name of an image in a format that `decode` does not read."""
    return name.lower().endswith(_UNREAD_SUFFIXES) and not is_clutter(Path(name).name)


def refuse_unread_images(folder: Path, names: Iterable[str]) -> None:
    if found := sorted(filter(is_unread_image, names)):
        refuse(
            "files",
            f"{folder} holds {len(found):,} image(s) in a format that is not read, such as "
            f"{found[0]}. They would be left out.\nConvert them to JPEG or PNG, and move the "
            "originals to another folder.",
        )


def decode(content: bytes, name: str) -> Image.Image:
    try:
        Image.init()
        formats = [each for each in _FORMATS if each in Image.OPEN]
        return as_shown(Image.open(io.BytesIO(content), formats=formats), name)
    except Refusal:
        raise
    except Exception as error:  # decoders raise many exception types
        unknown = isinstance(error, Image.UnidentifiedImageError)
        cause = "it is empty" if not content else "it is not an image" if unknown else error
        raise unreadable(name, cause) from error


def unreadable(name: str, cause: object) -> Unreadable:
    return Unreadable(
        f"{name} cannot be read: {cause}.\n`evenstep check` lists all such files. Mend or remove "
        "them, or leave them out with dataset.skip_unreadable=true."
    )


def as_shown(image: Image.Image, name: str = "an image") -> Image.Image:
    """Applies the EXIF rotation, converts to 8-bit RGB, and makes transparent areas white."""
    if _is_deep(image):
        refuse(
            "bit_depth",
            f"{name} has more than 8 bits a channel, and would lose them.\nSave the images as "
            "float32 arrays for dataset=arrays, or scale them to 8 bits over the range that "
            "matters to you.",
        )
    image.load()
    if image.getexif().get(0x0112, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    elif image.mode == "F":
        values = np.asarray(image) * (255 if np.asarray(image).max() <= 1 else 1)
        image = Image.fromarray(values.clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _is_deep(image: Image.Image) -> bool:
    # Pillow opens 16-bit colour as RGB, so only the layout of the stored pixels shows it.
    layouts = (str(tile[3]) for tile in getattr(image, "tile", None) or ())
    return image.mode[0] in "IF" or any(re.search(r";16[BLN]", each) for each in layouts)
