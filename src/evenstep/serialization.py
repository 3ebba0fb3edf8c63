"""State that loads with `torch.load(weights_only=True)`, which refuses NumPy's values."""

import copy
import io
import os
import threading
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from evenstep.errors import UserError

# Where a NumPy value stood, its dtype, and whether it was an array.
NumpyEntry = tuple[list[Any], str, bool]

_PLAIN = (torch.Tensor, torch.nn.Parameter, type(None), bool, int, float, str, bytes)
_NUMBERS = "?bBhHiIlLqQefd"  # NumPy's codes of the types that a tensor or Python can hold
_NUMPY_GLOBALS: list[Any] = [
    *(np.ndarray, np.dtype, np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0]),
    *{type(np.dtype(code)) for code in _NUMBERS + "U"},
]
# torch's list of safe globals is the whole process's, so a background save's load that ends would
# take NumPy off it under a load on the training thread. No worker is forked with the lock held.
_LOADING = threading.Lock()
os.register_at_fork(
    before=_LOADING.acquire, after_in_parent=_LOADING.release, after_in_child=_LOADING.release
)


def load(file: Path | io.BytesIO, **options: Any) -> Any:
    """Also accepts NumPy's numbers, which ranks send each other and format 1 may hold."""
    with _LOADING, torch.serialization.safe_globals(_NUMPY_GLOBALS):
        return torch.load(file, weights_only=True, **options)


def without_numpy(state: dict[str, Any]) -> tuple[dict[str, Any], list[NumpyEntry]]:
    """The state with tensors and Python's numbers in place of NumPy's, and where those stood.

    Raises if anything in it could be saved but not loaded again.
    """
    entries: list[NumpyEntry] = []

    def convert(value: Any, path: list[Any]) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, np.generic) and value.dtype.char in _NUMBERS + "U":
            entries.append((path, value.dtype.str, False))
            return value.item()
        if isinstance(value, np.ndarray) and value.dtype.char in _NUMBERS:
            entries.append((path, value.dtype.str, True))
            return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
        if type(value) in (dict, OrderedDict) and all(type(key) in _PLAIN for key in value):
            converted = copy.copy(value)  # keeps the module versions that a state dict carries
            converted.update({key: convert(each, [*path, key]) for key, each in value.items()})
            return converted
        if type(value) in (list, tuple):
            return type(value)(convert(each, [*path, n]) for n, each in enumerate(value))
        if not is_loadable(value):
            raise UserError(
                f"the checkpoint's {'.'.join(map(str, path))} would hold a {type(value).__name__} "
                "that torch.load(weights_only=True) cannot read back.\nMake its state_dict or "
                "get_extra_state return only tensors, arrays, numbers, text, lists and dicts."
            )
        return value

    return convert(state, []), entries


def with_numpy(state: dict[str, Any], entries: list[NumpyEntry]) -> dict[str, Any]:
    """Undoes `without_numpy`, in place."""

    def restore(value: Any, path: list[Any], dtype: str, is_array: bool) -> Any:
        if not path:
            return value.numpy().astype(dtype) if is_array else np.dtype(dtype).type(value)
        container = list(value) if isinstance(value, tuple) else value
        container[path[0]] = restore(container[path[0]], path[1:], dtype, is_array)
        return tuple(container) if isinstance(value, tuple) else container

    for entry in entries:
        restore(state, *entry)
    return state


def is_loadable(value: Any) -> bool:
    try:
        torch.save(value, stored := io.BytesIO())
        torch.load(io.BytesIO(stored.getvalue()), weights_only=True)
    except Exception:  # pickling fails in many ways
        return False
    return True
