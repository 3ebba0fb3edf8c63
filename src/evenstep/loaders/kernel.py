"""Gather, crop, flip and normalize in one compiled pass. `CropFlip` is its reference."""

import functools
from collections.abc import Callable

import numba
import numpy as np

_index = np.uintp  # an unsigned index spares the check for a negative one


def gather(
    images: np.ndarray, records: np.ndarray, moves: np.ndarray, scaling: np.ndarray, out: np.ndarray
) -> None:
    """`out[n]` is the NCHW uint8 `images[records[n]]`, moved by `moves[n]`: down, across, flip.

    `scaling` is each channel's mean and 1/std. Outside the image it is black. Nothing is checked.
    """
    _, channels, _, width = images.shape
    is_planar = images.flags.c_contiguous
    if not is_planar and not images.transpose(0, 2, 3, 1).flags.c_contiguous:
        return gather(
            np.ascontiguousarray(images[records]), np.arange(len(records)), moves, scaling, out
        )
    flat = (images if is_planar else images.transpose(0, 2, 3, 1)).reshape(len(images), -1)
    return _compiled(width, 1 if is_planar else channels)(flat, records, moves, scaling, out)


@functools.cache
def _compiled(width: int, stride: int) -> Callable[..., None]:
    """With these two as constants, the compiler turns each row into a few vector instructions."""

    @numba.njit(cache=True, nogil=True, error_model="numpy")
    def kernel(
        flat: np.ndarray,
        records: np.ndarray,
        moves: np.ndarray,
        scaling: np.ndarray,
        out: np.ndarray,
    ) -> None:
        count, channels, height, _ = out.shape
        area, unit = height * width, np.float32(1 / 255)
        plane = np.zeros(area + 2 * width, np.float32)  # with room for a row to overhang
        for n in range(count):
            down, flipped = moves[n, 0], moves[n, 2]
            across = min(max(moves[n, 1], -width), width)
            # The columns that overhang, which are drawn and then blacked out.
            gap = (
                range(abs(across)) if (across < 0) != flipped else range(width - abs(across), width)
            )
            for channel in range(channels):
                source = flat[records[n], channel * (area if stride == 1 else 1) :]
                target, mean, gain = out[n, channel], scaling[0, channel], scaling[1, channel]
                for at in range(area):
                    plane[width + at] = (np.float32(source[stride * at]) * unit - mean) * gain
                black = -mean * gain
                for y in range(height):
                    start = _index((y + down + 1) * width + across)
                    if not 0 <= y + down < height:
                        for x in range(width):
                            target[y, x] = black
                    elif flipped:
                        for x in range(width):
                            target[y, x] = plane[start + _index(width - 1 - x)]
                    else:
                        for x in range(width):
                            target[y, x] = plane[start + _index(x)]
                for x in gap:
                    for y in range(height):
                        target[y, _index(x)] = black

    return kernel
