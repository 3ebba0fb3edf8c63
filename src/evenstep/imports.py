"""Imports torch sooner, by pausing the garbage collector, which would walk it again and again."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache


def import_torch() -> None:
    if "torch" not in sys.modules:
        with _without_collecting():
            import torch  # noqa: F401


@cache
def import_optimizers() -> None:
    """The first optimizer imports torch's compiler. Call this before any model or data exists."""
    import torch

    with _without_collecting():
        torch.optim.SGD([torch.nn.Parameter(torch.empty(0))])


@contextmanager
def _without_collecting() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # later collections skip all that exists now
        if was_on:
            gc.enable()
