"""Gather, crop, flip and normalize in one compiled pass. `CropFlip` is its reference."""

import numba
import numpy as np

_index = np.uintp  # an unsigned index spares the check for a negative one


@numba.njit(cache=True, nogil=True)
def gather(
    images: np.ndarray, records: np.ndarray, moves: np.ndarray, table: np.ndarray, out: np.ndarray
) -> None:
    """`out[n]` is the NCHW uint8 `images[records[n]]`, moved by `moves[n]`: down, across, flip.

    `table[channel, value]` is what a pixel becomes. Outside the image the value is 0.
    """
    count, channels, height, width = out.shape
    for n in range(count):
        down, across, flipped = moves[n]
        first = min(max(-across, 0), width)  # the columns of the crop that lie in the image
        last = max(min(width - across, width), first)
        for channel in range(channels):
            source, target, values = images[records[n], channel], out[n, channel], table[channel]
            if down != 0 or across != 0:
                target[:] = values[0]
            for y in range(max(-down, 0), min(height - down, height)):
                row, to = _index(y + down), _index(y)
                if flipped:
                    for x in range(first, last):
                        target[to, _index(width - 1 - x)] = values[source[row, _index(x + across)]]
                else:
                    for x in range(first, last):
                        target[to, _index(x)] = values[source[row, _index(x + across)]]
