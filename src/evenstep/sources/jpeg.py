"""A fast path for decoding ordinary JPEGs."""

import io
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import simplejpeg
import torch
from PIL import JpegImagePlugin

from evenstep.sources.decoding import MOST_PIXELS, decode

_START, _END = b"\xff\xd8\xff", b"\xff\xd9"
_BASELINE_FRAME = b"\xff\xc0"
_BEFORE_THE_FRAME = {0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)}  # tables, comments, metadata
_METADATA, _SCAN = 0xE1, 0xDA  # EXIF or XMP, and the start of the pixels
_ORIENTATION, _BLOCK = 0x0112, 16


def plain_jpeg_size(content: bytes) -> tuple[int, int] | None:
    """The height and width of a JPEG that is complete, has no EXIF rotation, and is RGB or grey.

    Returns None for any other file, which must go through the general `decode`.
    """
    if not (content.startswith(_START) and content.endswith(_END)):
        return None
    try:
        if any(content[at + 1] == _METADATA for at in _segments(content)):
            header = JpegImagePlugin.JpegImageFile(io.BytesIO(content))  # which is slower
            is_plain = header.mode in ("RGB", "L") and header.getexif().get(_ORIENTATION, 1) == 1
            width, height = header.size
        else:
            height, width, colours, _ = simplejpeg.decode_jpeg_header(content)
            is_plain = colours in ("YCbCr", "RGB", "Gray")
    except Exception:  # `decode` says what is wrong with it
        return None
    return (height, width) if is_plain and height * width <= MOST_PIXELS else None


def _segments(content: bytes) -> Iterator[int]:
    """Where each part of the header starts."""
    at = 2
    while content[at : at + 1] == b"\xff" and content[at + 1] != _SCAN:
        yield at
        at += 2 + int.from_bytes(content[at + 2 : at + 4], "big")


def decode_top(content: bytes, size: tuple[int, int], rows: int, shrink: int) -> np.ndarray:
    """Decodes at least the top `rows` rows of a plain JPEG, as HWC at 1/`shrink` scale.

    Rows are decoded from the top, so a smaller height in the header stops the decoder early.
    """
    height, width = min(size[0], rows + _BLOCK), size[1]  # chroma needs the next block too
    at = next((at for at in _segments(content) if content[at + 1] not in _BEFORE_THE_FRAME), 0)
    if content[at : at + 2] == _BASELINE_FRAME:
        whole = memoryview(content)
        content = b"".join([whole[: at + 5], height.to_bytes(2, "big"), whole[at + 7 :]])
    else:
        height = size[0]
    least = {"min_height": -(-height // shrink), "min_width": -(-width // shrink)}
    # Not strict, or the rows that are left over would be reported as corruption.
    return simplejpeg.decode_jpeg(content, strict=False, **(least if shrink > 1 else {}))


@dataclass(frozen=True)
class Undecoded:
    """A plain JPEG, for a transform that can say how many rows it needs."""

    content: bytes
    name: str
    size: tuple[int, int]

    def top(self, rows: int) -> torch.Tensor:
        """At least that many rows, as CHW in channels-last order."""
        try:
            pixels = decode_top(self.content, self.size, rows, 1)
        except ValueError:  # a damaged file
            pixels = np.array(decode(self.content, self.name))
        return torch.from_numpy(pixels).permute(2, 0, 1)
