"""Reads CIFAR's "python version" files.

They are pickles, which can run code when loaded. So they are never unpickled: the pixels,
labels and names are extracted from the pickle's opcodes.
"""

import pickletools
from pathlib import Path
from typing import Any

import numpy as np

from evenstep.errors import UserError

__all__ = ["read_cifar_batch", "read_cifar_names"]

_LITERALS = ("INT", "STRING", "UNICODE", "BYTE")


def read_cifar_batch(path: Path, labels_key: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the images (uint8, NCHW) and the labels of one CIFAR batch file.

    Args:
        path: The file, such as `data_batch_1`.
        labels_key: The entry with the labels: `labels`, or `fine_labels` for CIFAR-100.
    """
    lists, longest = _scan(path)
    labels = lists.get(labels_key, [])
    if not labels or len(longest) != len(labels) * 3 * 32 * 32:
        raise _damaged(path, f"it does not hold one 32x32 image for each of its {labels_key}")
    pixels = np.frombuffer(longest.encode("latin1"), np.uint8)
    return pixels.reshape(-1, 3, 32, 32), np.array(labels)


def read_cifar_names(path: Path, names_key: str) -> list[str]:
    """Returns the class names in a CIFAR metadata file.

    Args:
        path: The file: `batches.meta`, or `meta` for CIFAR-100.
        names_key: The entry with the names: `label_names`, or `fine_label_names` for CIFAR-100.
    """
    lists, _ = _scan(path)
    if names_key not in lists:
        raise _damaged(path, f"it has no {names_key}")
    return lists[names_key]


def _scan(path: Path) -> tuple[dict[str, list[Any]], str]:
    """The pickle's flat lists by dict key, and its longest string, which holds the pixels."""
    lists: dict[str, list[Any]] = {}
    values: list[Any] = [""]
    current: list[Any] = []
    mark = 0
    try:
        for opcode, value, _ in pickletools.genops(path.read_bytes()):
            if opcode.name == "EMPTY_LIST":
                current = lists.setdefault(values[-1], [])
            elif opcode.name == "MARK":
                mark = len(values)
            elif opcode.name in ("APPEND", "APPENDS"):
                current += values[-1:] if opcode.name == "APPEND" else values[mark:]
            # Python 3 writes bytes for Python 2 as text followed by the name of this codec.
            elif any(kind in opcode.name for kind in _LITERALS) and value != "latin1":
                is_bytes = isinstance(value, bytes | bytearray)
                values.append(value.decode("latin1") if is_bytes else value)  # type: ignore[union-attr]
    except (OSError, ValueError) as error:
        raise _damaged(path, str(error)) from error
    return lists, max((value for value in values if isinstance(value, str)), key=len)


def _damaged(path: Path, cause: str) -> UserError:
    return UserError(f"{path} is not a whole CIFAR file: {cause}.\nFetch it again.")
