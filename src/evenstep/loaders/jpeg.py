"""What the fast decoders need to know of a file before they decode it."""

import io

from PIL import JpegImagePlugin

from evenstep.sources.decoding import MOST_PIXELS

_START, _END = b"\xff\xd8\xff", b"\xff\xd9"
_ORIENTATION = 0x0112


def plain_jpeg_size(content: bytes) -> tuple[int, int] | None:
    """The height and width of a JPEG that is whole, upright, and RGB or grey.

    Any other file gives None, and goes through `decode`, which knows what a viewer would show.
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
