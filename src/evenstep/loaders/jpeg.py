"""A fast path for decoding ordinary JPEGs."""

import io

import numpy as np
import simplejpeg
from PIL import JpegImagePlugin

from evenstep.sources.decoding import MOST_PIXELS

_START, _END = b"\xff\xd8\xff", b"\xff\xd9"
_BASELINE_FRAME = b"\xff\xc0"
_BEFORE_THE_FRAME = {0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)}  # tables, comments, metadata
_ORIENTATION, _BLOCK = 0x0112, 16


def plain_jpeg_size(content: bytes) -> tuple[int, int] | None:
    """The height and width of a JPEG that is complete, has no EXIF rotation, and is RGB or grey.

    Returns None for any other file, which must go through the general `decode`.
    """
    if not (content.startswith(_START) and content.endswith(_END)):
        return None
    try:
        header = JpegImagePlugin.JpegImageFile(io.BytesIO(content))
        is_plain = header.mode in ("RGB", "L") and header.getexif().get(_ORIENTATION, 1) == 1
    except Exception:  # `decode` says what is wrong with it
        return None
    width, height = header.size
    return (height, width) if is_plain and height * width <= MOST_PIXELS else None


def decode_top(content: bytes, size: tuple[int, int], rows: int, shrink: int) -> np.ndarray:
    """Decodes at least the top `rows` rows of a plain JPEG, as HWC at 1/`shrink` scale.

    Rows are decoded from the top, so a smaller height in the header stops the decoder early.
    """
    height, width = min(size[0], rows + _BLOCK), size[1]  # chroma needs the next block too
    at = 2
    while content[at : at + 1] == b"\xff" and content[at + 1] in _BEFORE_THE_FRAME:
        at += 2 + int.from_bytes(content[at + 2 : at + 4], "big")
    if content[at : at + 2] == _BASELINE_FRAME:
        content = b"".join([content[: at + 5], height.to_bytes(2, "big"), content[at + 7 :]])
    else:
        height = size[0]
    least = {"min_height": -(-height // shrink), "min_width": -(-width // shrink)}
    # Not strict, or the rows that are left over would be reported as corruption.
    return simplejpeg.decode_jpeg(content, strict=False, **(least if shrink > 1 else {}))
