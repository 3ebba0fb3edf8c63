"""Reads the idx files of MNIST and its relatives, gzipped or not."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from evenstep.errors import UserError

__all__ = ["find_idx", "read_idx"]

_GZIP = b"\x1f\x8b"
_UNSIGNED_BYTES = b"\0\0\x08"


def find_idx(folder: Path, name: str) -> Path | None:
    """Returns the path of an idx file under any of its common names, or None if it is missing.

    Args:
        folder: The folder to look in.
        name: The standard name without `.gz`, such as `train-images-idx3-ubyte`.
    """
    # Some unpackers turn `images-idx3-ubyte` into `images.idx3-ubyte`, or into a folder.
    dotted = name.replace("-idx", ".idx")
    spellings = (name, f"{name}.gz", dotted, f"{dotted}.gz", f"{name}/{name}")
    return next((folder / each for each in spellings if (folder / each).is_file()), None)


def read_idx(path: Path) -> np.ndarray:
    """Returns the uint8 array in an idx file.

    Args:
        path: The file, gzipped or not.
    """
    try:
        content = path.read_bytes()
        if content.startswith(_GZIP):  # not by suffix: a browser may unzip it and keep `.gz`
            content = gzip.decompress(content)
        if not content.startswith(_UNSIGNED_BYTES):
            raise ValueError("it does not start like one")
        shape = struct.unpack_from(f">{content[3]}I", content, 4)
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape))
        if len(values) != math.prod(shape):
            raise ValueError(f"it holds {len(values):,} values, not {math.prod(shape):,}")
    except (OSError, EOFError, IndexError, ValueError, struct.error, zlib.error) as error:
        raise UserError(f"{path} is not a whole idx file: {error}.\nFetch it again.") from error
    return values.reshape(shape).copy()
