"""`deterministic=true`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from evenstep.environment import environment


@contextmanager
def deterministic_algorithms() -> Iterator[None]:
    """Enter it before the first CUDA matrix product, when cuBLAS reads its variable."""
    workspace = os.environ.get("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    before = torch.are_deterministic_algorithms_enabled()
    with environment({"CUBLAS_WORKSPACE_CONFIG": workspace}):
        torch.use_deterministic_algorithms(True)
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(before)
