"""Gather, crop, flip and normalize in one compiled pass. It must match `CropFlip`.

Its loops are shaped for the vectorizer: whole rows, with unsigned indexes and no branch inside.
"""

from collections.abc import Callable

import numba
import numpy as np

_index = np.uintp


def _compiled(function: Callable[..., None]) -> Callable[..., None]:
    try:
        return numba.njit(cache=True, nogil=True)(function)
    except RuntimeError:  # neither the install nor a home folder can hold the cache
        return numba.njit(nogil=True)(function)


def gather(
    images: np.ndarray, records: np.ndarray, moves: np.ndarray, scaling: np.ndarray, out: np.ndarray
) -> None:
    """Writes `images[records[n]]` (NCHW uint8), shifted, flipped and normalized, to `out[n]`.

    `moves[n]` is (vertical offset, horizontal offset, flip). `scaling` is each channel's mean and
    1/std. Pixels outside the image are black. Indices are not bounds-checked.
    """
    if is_rgb := images.shape[1] == 3 and images.transpose(0, 2, 3, 1).flags.c_contiguous:
        images = images.transpose(0, 2, 3, 1)
    elif not images.flags.c_contiguous:
        images, records = np.ascontiguousarray(images[records]), np.arange(len(records))
    _gather(images.reshape(len(images), -1), is_rgb, records, moves, scaling, out)


@_compiled
def _gather(
    images: np.ndarray,
    is_rgb: bool,
    records: np.ndarray,
    moves: np.ndarray,
    scaling: np.ndarray,
    out: np.ndarray,
) -> None:
    count, channels, height, width = out.shape
    planes = np.zeros((channels, (height + 2) * width), np.float32)  # a row may overhang each end
    for n in range(count):
        _normalize(images[records[n]], is_rgb, scaling, planes, width)
        down, across, flipped = moves[n, 0], min(max(moves[n, 1], -width), width), moves[n, 2]
        gap = 0 if (across < 0) != flipped else width - abs(across)  # the first column to black out
        for channel in range(channels):
            plane, target = planes[channel], out[n, channel]
            black = -scaling[0, channel] * scaling[1, channel]
            for y in range(height):
                start = (y + down + 1) * width + across
                if not 0 <= y + down < height:
                    for x in range(width):
                        target[y, x] = black
                elif flipped:
                    for x in range(width):
                        target[y, x] = plane[_index(start + width - 1 - x)]
                else:
                    for x in range(width):
                        target[y, x] = plane[_index(start + x)]
            for x in range(gap, gap + abs(across)):
                for y in range(height):
                    target[y, _index(x)] = black


@_compiled
def _normalize(
    image: np.ndarray, is_rgb: bool, scaling: np.ndarray, planes: np.ndarray, margin: int
) -> None:
    area, unit, mean, gain = len(image) // len(planes), np.float32(1 / 255), scaling[0], scaling[1]
    if is_rgb:
        red, green, blue = planes[0, margin:], planes[1, margin:], planes[2, margin:]
        means, gains = (mean[0], mean[1], mean[2]), (gain[0], gain[1], gain[2])
        for at in range(area):
            red[at] = (np.float32(image[3 * at]) * unit - means[0]) * gains[0]
            green[at] = (np.float32(image[3 * at + 1]) * unit - means[1]) * gains[1]
            blue[at] = (np.float32(image[3 * at + 2]) * unit - means[2]) * gains[2]
        return
    for channel in range(len(planes)):
        source, plane = image[channel * area :], planes[channel, margin:]
        channel_mean, channel_gain = mean[channel], gain[channel]
        for at in range(area):
            plane[at] = (np.float32(source[at]) * unit - channel_mean) * channel_gain
