"""What the engine asks of a task."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, Literal, Protocol

import torch
from torch import nn

from evenstep.distributed.strategy import Number
from evenstep.errors import UserError
from evenstep.interfaces import (
    check_interface,
    class_name,
    is_read,
    original,
    overrides,
    with_defaults,
)
from evenstep.modules.roots import sparse_embeddings

MAIN = "optimizer"  # the main optimizer's name, among `optimizers` and in a task's `phases`

Rows = dict[str, torch.Tensor]
Sums = Mapping[str, Number]
_NO_SUMS: Sums = {}
Loss = tuple[torch.Tensor, Number] | tuple[torch.Tensor, Number, Sums]
LossFunction = Callable[[nn.Module, Any], Loss]


class Task(Protocol):
    """The only code that looks inside a batch. It needs `loss`, `phases`, or the two methods
    of a `WholeBatchTask`.

    A task may have a callback's hooks. One that is an `nn.Module` is trained and saved with the
    model.
    """

    best_metric: str = "val/loss"  # what `best.pt` is chosen by, unless the config says otherwise
    best_mode: Literal["min", "max"] | None = None  # needed unless the metric is a well-known one
    mixes_records: bool = False  # True if a record's loss depends on the rest of its micro-batch
    # A function like `loss` for each optimizer, by its name, in the order in which they run.
    phases: Mapping[str, LossFunction] | None = None

    def loss(self, model: nn.Module, batch: Any) -> Loss:
        """The summed loss, its weight (records, or tokens), and optionally more sums to log."""
        own: Any = self
        return own.batch_loss(model, own.encode(model, batch))

    def evaluate(self, model: nn.Module, batch: Any) -> Mapping[str, Any] | None:
        """Sums over the batch, a `Sum` of an array, or tensors and lists with a row a record.

        Single numbers are divided by the number of records, or by the entry `weight`.
        """
        loss, weight, sums = summed_loss(self, self.loss, model, batch)
        return {"loss": loss, "weight": weight, **sums}

    def metrics(self, outputs: dict[str, Any]) -> Mapping[str, Any]:
        """More metrics, from what `evaluate` returned on all ranks. Rows are in record order."""
        return {}

    def predict(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        """Tensors or lists with a row for each record: the columns of a file of predictions."""
        raise UserError(
            f"predictions need {class_name(self)}.predict(model, batch), which returns a dict "
            "of tensors or lists with a row for each record."
        )

    def draw(self, model: nn.Module, batch: Any) -> Any:
        """Images for `callbacks=samples`, in any form that `context.log_image` takes."""
        return None


class WholeBatchTask(Protocol):
    """In place of `loss`, for one that compares records, such as a contrastive loss."""

    @abstractmethod
    def encode(self, model: nn.Module, batch: Any) -> Rows:
        """Tensors with a row for each record of a micro-batch. It may be called again."""

    @abstractmethod
    def batch_loss(self, model: nn.Module, encoded: Rows) -> Loss:
        """What `loss` returns, from the rows of the step's whole batch, in position order."""


def from_mean(mean: torch.Tensor, weight: Number) -> tuple[torch.Tensor, Number]:
    """What a task's `loss` returns, for a model or a criterion that gives a mean.

    Args:
        mean: The mean loss.
        weight: How many records or tokens it is the mean of.
    """
    if isinstance(weight, torch.Tensor):
        mean = torch.where(weight > 0, mean, 0)  # the mean of nothing is NaN
    return mean.float() * weight, weight


def checked_task(own: object) -> Task:
    task = with_defaults(own, Task, "task")
    if has_batch_loss(task):
        check_interface(own, WholeBatchTask, "task")
    elif not (phases_of(task) or overrides(task, Task, "loss")):
        raise UserError(
            f"the task {class_name(task)} needs a method loss(model, batch), or phases: a dict "
            "of such methods by optimizer, or encode(model, batch) and batch_loss(model, encoded)."
        )
    elif hasattr(own, "encode") and hasattr(own, "batch_loss") and not is_read(own, "batch_loss"):
        raise UserError(
            f"the task {class_name(task)} has batch_loss beside a loss or phases, which would be "
            "used in its place.\nKeep one of them."
        )
    return task


def has_batch_loss(task: Task) -> bool:
    has_another = phases_of(task) or overrides(task, Task, "loss")
    return hasattr(original(task), "batch_loss") and not has_another


def scores_by_batch_loss(task: Task) -> bool:
    return has_batch_loss(task) and not overrides(task, Task, "evaluate")


def encoded_rows(task: Any, model: nn.Module, batch: Any, records: int) -> Rows:
    rows = task.encode(model, batch)
    if not (isinstance(rows, Mapping) and rows and all(map(torch.is_tensor, rows.values()))):
        raise UserError(
            f"{class_name(task)}.encode must return a dict of tensors.\n"
            'For example: return {"embedding": model(batch[0]), "label": batch[1]}'
        )
    for name, tensor in rows.items():
        if tensor.shape[:1] != (records,):
            raise UserError(
                f"{class_name(task)}.encode gives {name} the shape {list(tensor.shape)}, for "
                f"{records} record(s).\nGive it a row for each. Return two views under two names, "
                "and use a temperature in batch_loss."
            )
    return dict(rows)


def phases_of(task: Task) -> dict[str, LossFunction]:
    phases = task.phases or {}
    if not (isinstance(phases, Mapping) and all(map(callable, phases.values()))):
        raise UserError(
            f"{class_name(task)}.phases must be a dict of methods like loss, by optimizer.\n"
            "If it is something else of your own, rename it."
        )
    return dict(phases)


def can_evaluate(task: Task) -> bool:
    return has_batch_loss(task) or any(overrides(task, Task, name) for name in ("loss", "evaluate"))


def module_of(task: Task) -> nn.Module | None:
    """The task's own object, if that is an `nn.Module`."""
    own = original(task)
    return own if isinstance(own, nn.Module) else None


def summed_loss(
    task: Task, function: LossFunction, model: nn.Module, batch: Any
) -> tuple[torch.Tensor, Number, Sums]:
    result: Any = function(model, batch)
    is_tuple = isinstance(result, tuple) and len(result) in (2, 3)
    if is_tuple and getattr(result[0], "ndim", None) == 0:
        if len(result) == 2:
            return result[0], result[1], _NO_SUMS
        if isinstance(result[2], Mapping):
            return result[0], result[1], {k: _kept(k, v) for k, v in result[2].items()}
    raise UserError(
        f"{class_name(task)}.{getattr(function, '__name__', 'loss')} must return the summed loss "
        "(one number) and its weight, and may add a dict of more sums.\n"
        "For example: return losses.sum(), len(losses)"
    )


def _kept(name: str, value: Any) -> Number:
    if name in ("loss", "weight", "grad_norm", "skipped_steps"):
        raise UserError(f"the task returns a sum named {name}, as evenstep's own is. Rename it.")
    if isinstance(value, torch.Tensor) and value.ndim == 0:
        return value.detach().to(torch.float64, copy=True)
    if not isinstance(value, Real):
        raise UserError(f"the task's sum {name} is not one number. Add it up with .sum()")
    return float(value)


class TaskForward(nn.Module):
    """The model and its task as one module, so that DDP sees one forward pass a micro-batch."""

    def __init__(self, model: nn.Module, task: Task, find_unused_parameters: bool) -> None:
        super().__init__()
        self.model, self.task = model, module_of(task)
        self.phases = phases_of(task)
        self._losses: dict[str | None, LossFunction] = {None: task.loss}
        self._losses.update(self.phases.items())
        self.interface, self._find_unused = task, find_unused_parameters

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()

    def loss(self, batch: Any, phase: str | None) -> tuple[torch.Tensor, Number, Sums]:
        return summed_loss(self.interface, self._losses[phase], self.model, batch)

    def idle(self) -> tuple[torch.Tensor, Number, Sums]:
        """For a rank with no micro-batch in this step."""
        # The other ranks wait for this one's gradients, so give zeros. If DDP looks for unused
        # parameters, one gradient is enough, and the other parameters stay unused.
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        touched = trained[:1] if self._find_unused else trained
        sparse = {each.weight for each in sparse_embeddings(self)}
        sums = [(_no_rows_of(each) if each in sparse else each).sum().float() for each in touched]
        return torch.stack(sums).sum() * 0, 0, _NO_SUMS


def _no_rows_of(table: nn.Parameter) -> torch.Tensor:
    """Its gradient is sparse and empty. DDP expects a sparse one from every rank."""
    return nn.functional.embedding(table.new_zeros(0, dtype=torch.long), table, sparse=True)
