"""What the engine asks of a task."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Literal, Protocol

import torch
from torch import nn

from evenstep.distributed.parallel import Number
from evenstep.errors import UserError
from evenstep.interfaces import class_name, original
from evenstep.training.modules import sparse_embeddings


class Task(Protocol):
    """The only code that looks inside a batch. Only `loss` is required.

    A task that is an `nn.Module` is trained and saved with the model.
    """

    best_metric: str = "val/loss"  # what `best.pt` is chosen by, unless the config says otherwise
    best_mode: Literal["min", "max"] | None = None  # None: guessed from the metric's name
    mixes_records: bool = False  # True if a record's loss depends on the rest of its micro-batch

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any) -> tuple[torch.Tensor, Number]:
        """The summed loss, and its weight: the number of records, or of tokens."""

    def evaluate(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        """Sums over the batch, or tensors with a row for each record.

        Sums are divided by the number of records, or by the entry `weight` if there is one.
        """
        loss, weight = summed_loss(self, model, batch)
        return {"loss": loss, "weight": weight}

    def metrics(self, outputs: dict[str, torch.Tensor]) -> Mapping[str, Any]:
        """More metrics, from what `evaluate` returned on all ranks. Rows are in record order."""
        return {}

    def predict(self, model: nn.Module, batch: Any) -> Mapping[str, torch.Tensor]:
        """Tensors with a row for each record: the columns of `evenstep eval --predictions`."""
        raise UserError(
            f"--predictions needs {class_name(self)}.predict(model, batch), which returns a dict "
            "of tensors with a row for each record."
        )


def module_of(task: Task) -> nn.Module | None:
    """The task's own object, if that is an `nn.Module`."""
    own = original(task)
    return own if isinstance(own, nn.Module) else None


def summed_loss(task: Task, model: nn.Module, batch: Any) -> tuple[torch.Tensor, Number]:
    result = task.loss(model, batch)
    is_pair = isinstance(result, tuple) and len(result) == 2
    if not (is_pair and getattr(result[0], "ndim", None) == 0):
        raise UserError(
            f"{class_name(task)}.loss must return the summed loss (one number) and its weight.\n"
            "For example: return losses.sum(), len(losses)"
        )
    return result


class TaskForward(nn.Module):
    """The model and its task as one module, so that DDP sees one forward pass a micro-batch."""

    def __init__(self, model: nn.Module, task: Task, find_unused_parameters: bool) -> None:
        super().__init__()
        self.model, self.task = model, module_of(task)
        self._interface, self._find_unused = task, find_unused_parameters

    def forward(self, batches: list[Any]) -> tuple[torch.Tensor, Number]:
        """Takes a list of one micro-batch, or an empty one on a rank that is idle in this step."""
        if batches:
            return summed_loss(self._interface, self.model, batches[0])
        # The other ranks wait for this one's gradients, so give zeros. If DDP looks for unused
        # parameters, one gradient is enough, and the other parameters stay unused.
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        touched = trained[:1] if self._find_unused else trained
        sparse = {each.weight for each in sparse_embeddings(self)}
        sums = [(_no_rows_of(each) if each in sparse else each).sum().float() for each in touched]
        return torch.stack(sums).sum() * 0, 0


def _no_rows_of(table: nn.Parameter) -> torch.Tensor:
    """Its gradient is sparse and empty. DDP expects a sparse one from every rank."""
    return nn.functional.embedding(table.new_zeros(0, dtype=torch.long), table, sparse=True)
