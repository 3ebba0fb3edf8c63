"""Hashes the content of a dataset item, to tell whether two items are equal."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image


def digest(value: Any) -> str:
    hashed = hashlib.sha256()
    for piece in _pieces(value):
        hashed.update(piece)
    return hashed.hexdigest()[:16]


def _pieces(value: Any) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().to_dense()
        yield from _pieces((value.float() if value.is_floating_point() else value).numpy())
    elif isinstance(value, np.ndarray | np.generic):
        yield from _pieces(value.tolist()) if value.dtype == object else [value.tobytes()]
    elif isinstance(value, Image.Image):
        yield value.tobytes()
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _pieces(each)
    elif isinstance(value, bytes):
        yield value
    elif isinstance(value, str | int | float):
        yield repr(value).encode()
    else:  # its repr might contain a memory address
        yield from _pieces(getattr(value, "__dict__", type(value).__name__))
