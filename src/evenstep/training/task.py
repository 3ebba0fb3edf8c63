"""What the engine asks of a task."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, Literal, Protocol

import torch
from torch import nn

from evenstep.distributed.strategy import Number
from evenstep.errors import UserError
from evenstep.interfaces import class_name, original, overrides, with_defaults
from evenstep.modules.roots import sparse_embeddings

MAIN = "optimizer"  # the main optimizer's name, among `optimizers` and in a task's `phases`

Sums = Mapping[str, Number]
_NO_SUMS: Sums = {}
Loss = tuple[torch.Tensor, Number] | tuple[torch.Tensor, Number, Sums]
LossFunction = Callable[[nn.Module, Any], Loss]


class Task(Protocol):
    """The only code that looks inside a batch. It needs `loss` or `phases`.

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
        raise NotImplementedError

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
    if not (phases_of(task) or overrides(task, Task, "loss")):
        raise UserError(
            f"the task {class_name(task)} needs a method loss(model, batch), or phases: a dict "
            "of such methods by optimizer."
        )
    return task


def phases_of(task: Task) -> dict[str, LossFunction]:
    phases = task.phases or {}
    if not (isinstance(phases, Mapping) and all(map(callable, phases.values()))):
        raise UserError(
            f"{class_name(task)}.phases must be a dict of methods like loss, by optimizer.\n"
            "If it is something else of your own, rename it."
        )
    return dict(phases)


def can_evaluate(task: Task) -> bool:
    return overrides(task, Task, "loss") or overrides(task, Task, "evaluate")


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
        self._interface, self._find_unused = task, find_unused_parameters

    def forward(
        self, batches: list[Any], phase: str | None = None
    ) -> tuple[torch.Tensor, Number, Sums]:
        """Takes a list of one micro-batch, or an empty one on a rank that is idle in this step."""
        if batches:
            return summed_loss(self._interface, self._losses[phase], self.model, batches[0])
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
