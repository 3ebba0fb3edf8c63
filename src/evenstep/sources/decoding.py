"""Decodes an image file's bytes to RGB, as an image viewer would show it."""

import io

import numpy as np
from PIL import Image, ImageOps

from evenstep.errors import UserError

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".avif"),
)
# Pillow supports more formats, but runs external programs for some of them.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
MOST_PIXELS = Image.MAX_IMAGE_PIXELS or 2**31  # beyond this Pillow warns, and at twice it refuses


class Unreadable(UserError):
    pass


def is_clutter(name: str) -> bool:
    """Whether this is a hidden or system file, as left by notebooks, macOS or network drives."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "__pycache__")


def decode(content: bytes, name: str) -> Image.Image:
    try:
        Image.init()
        formats = [each for each in _FORMATS if each in Image.OPEN]
        return as_shown(Image.open(io.BytesIO(content), formats=formats))
    except Exception as error:  # decoders raise many exception types
        unknown = isinstance(error, Image.UnidentifiedImageError)
        cause = "it is empty" if not content else "it is not an image" if unknown else error
        raise unreadable(name, cause) from error


def unreadable(name: str, cause: object) -> Unreadable:
    return Unreadable(
        f"{name} cannot be read: {cause}.\n`evenstep check` lists all such files. Mend or remove "
        "them, or leave them out with dataset.skip_unreadable=true."
    )


def as_shown(image: Image.Image) -> Image.Image:
    """Applies the EXIF rotation, converts to 8-bit RGB, and makes transparent areas white."""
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
