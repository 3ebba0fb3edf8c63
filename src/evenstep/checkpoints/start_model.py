"""A task's frozen copy of the model that the run started from, such as DPO's reference.

It never changes, so it is written once, beside the checkpoints. Reading one puts it back.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from evenstep.checkpoints.only_trained import Hashes
from evenstep.checkpoints.weights_hash import tensor_hash
from evenstep.dtensors import whole

NAME = "start_model"  # of the task's argument, and of the attribute that it is kept in
FILE = "start_model.pth"
PREFIX = f"{NAME}."


def as_start_model(model: nn.Module) -> nn.Module:
    model.is_start_model = True  # type: ignore[assignment]
    return model.requires_grad_(False).eval()


def has_start_model(task: object) -> bool:
    return isinstance(task, nn.Module) and hasattr(getattr(task, NAME, None), "is_start_model")


def without_start_model(task: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in task.items() if not name.startswith(PREFIX)}


def gather_start_model(task: Mapping[str, Any], as_built: Hashes, keeps: bool) -> dict[str, Any]:
    """A collective. It leaves out the weights that still have their hashes in `as_built`."""
    weights, left_out = {}, {}
    for name in (name for name in task if name.startswith(PREFIX)):
        value = whole(task[name])
        if name in as_built and tensor_hash(value) == as_built[name][0]:
            left_out[name] = as_built[name][0]
        elif keeps:
            weights[name] = value.cpu() if isinstance(value, torch.Tensor) else value
    return {"task": weights, "task_left_out": left_out}
