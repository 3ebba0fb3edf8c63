"""Copies a batch to the GPU on a stream of its own.

The host runs ahead of the GPU, so the copy then overlaps the step before.
"""

from functools import cache
from typing import Any

import torch

from evenstep.containers import map_leaves, to_device


def upload(batch: Any, device: torch.device) -> Any:
    if device.type != "cuda":
        return to_device(batch, device)
    side, main = _copy_stream(device), torch.cuda.current_stream(device)

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cpu or tensor.layout != torch.strided:
            return tensor
        tensor = tensor.pin_memory()  # or the host would wait; it does nothing if it is pinned
        with torch.cuda.stream(side):
            copied = tensor.to(device, non_blocking=True)
        copied.record_stream(main)  # so that its memory is not reused while the step reads it
        return copied

    # An object with a `to` of its own, such as a PackedSequence, may keep some tensors on the host.
    def moves_itself(value: Any) -> bool:
        return isinstance(value, torch.Tensor) or hasattr(value, "to")

    batch = map_leaves(batch, moves_itself, lambda v: copy(v) if isinstance(v, torch.Tensor) else v)
    main.wait_stream(side)
    return to_device(batch, device)


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
