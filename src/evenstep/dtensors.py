"""Under FSDP a weight is a DTensor, of which each rank holds some rows. Others pass through."""

from typing import Any

import torch


def is_dtensor(value: Any) -> bool:
    """Without importing the class, which would add a second to every run's start."""
    return isinstance(value, torch.Tensor) and type(value).__name__ == "DTensor"


def local(tensor: Any) -> torch.Tensor:
    """This rank's part. It shares the tensor's memory."""
    return tensor.detach().to_local() if is_dtensor(tensor) else tensor


def whole(tensor: Any) -> torch.Tensor:
    """A collective."""
    return tensor.detach().full_tensor() if is_dtensor(tensor) else tensor


def own_rows(full: torch.Tensor, like: Any) -> torch.Tensor:
    """The rows of `full` that this rank holds of a DTensor. They are dealt as `chunk` cuts."""
    mesh = like.device_mesh
    size = -(-len(full) // mesh.size(-1))
    return full[mesh.get_coordinate()[-1] * size :][:size]


def empty_sharded(shape: torch.Size, dtype: torch.dtype, like: Any) -> torch.Tensor:
    from torch.distributed.tensor import empty

    return empty(shape, dtype=dtype, device_mesh=like.device_mesh, placements=like.placements)
