"""What the engine asks of a task. `docs/own-code.md` has the optional methods."""

from typing import Any, Protocol

import torch
from torch import nn

from evenstep.errors import UserError
from evenstep.training.losses import Number


class Task(Protocol):
    def loss(self, model: nn.Module, batch: Any) -> tuple[torch.Tensor, Number]:
        """The summed loss, and what it is summed over: records, or tokens."""


def summed_loss(task: Task, model: Any, batch: Any) -> tuple[torch.Tensor, Number]:
    result = task.loss(model, batch)
    if not (isinstance(result, tuple) and len(result) == 2 and getattr(result[0], "ndim", 1) == 0):
        raise UserError(
            f"{type(task).__name__}.loss must return the summed loss (one number) and its weight.\n"
            "For example: return losses.sum(), len(losses)"
        )
    return result


class Objective(nn.Module):
    """The model and its task as one module, so that DDP sees one forward pass a micro-batch."""

    def __init__(self, model: nn.Module, task: Task, sparse_use: bool) -> None:
        super().__init__()
        self.model, self.task, self.sparse_use = model, task, sparse_use

    def forward(self, batches: list[Any]) -> tuple[torch.Tensor, Number]:
        """Takes a list of one micro-batch, or of none for a rank that is idle in this step."""
        if batches:
            return summed_loss(self.task, self.model, batches[0])
        # The others wait for this rank's gradients. Where DDP looks for unused parameters one is
        # enough, and the rest stay unused.
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        touched = trained[:1] if self.sparse_use else trained
        return torch.stack([parameter.sum().float() for parameter in touched]).sum() * 0, 0
