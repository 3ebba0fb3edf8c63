"""Tasks whose target is a number, or a row of them: regression and multi-label classification."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from evenstep import UserError


class Regression:
    """Predicts one or more numbers for each record with a squared error. Reports MAE and RMSE."""

    best_metric, best_mode = "val/mae", "min"

    def loss(self, model: nn.Module, batch: Any) -> tuple[torch.Tensor, int]:
        """The sum of each record's mean squared error, and the number of records."""
        predictions, targets = self._rows(model, batch)
        return (predictions - targets).square().mean(1).sum(), len(targets)

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
        """Sums over the batch. They are added up over all ranks and divided by the records."""
        predictions, targets = self._rows(model, batch)
        errors = (predictions - targets).double()
        return {
            "loss": errors.square().mean(1).sum(),
            "mae": errors.abs().mean(1).sum(),
            "weight": torch.tensor(len(targets)),
        }

    def metrics(self, outputs: dict[str, torch.Tensor]) -> dict[str, float]:
        """The root of the mean squared error over the whole validation set."""
        return {"rmse": float((outputs["loss"] / outputs["weight"]).sqrt())}

    def predict(self, model: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
        """A row for each record: the columns of `evenstep eval --predictions`."""
        predictions, targets = self._rows(model, batch)
        return {"target": targets.squeeze(1), "prediction": predictions.squeeze(1)}

    def _rows(self, model: nn.Module, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return _outputs_and_targets(model, batch, "task=regression", "number")


class MultiLabel:
    """Predicts any number of labels for each record, with binary cross-entropy.

    Reports the F1 score over all labels of all records (micro), its mean over the labels that
    occur or are predicted (macro), and the fraction of records with every label right.

    Args:
        threshold: The probability above which a label counts as predicted.
    """

    best_metric, best_mode = "val/f1", "max"

    def __init__(self, threshold: float = 0.5) -> None:
        if not 0 < threshold < 1:
            raise UserError(f"task.threshold={threshold}, but it must be between 0 and 1.")
        self.threshold = threshold

    def loss(self, model: nn.Module, batch: Any) -> tuple[torch.Tensor, int]:
        """The sum of each record's mean loss over the labels, and the number of records."""
        logits, targets = self._rows(model, batch)
        return _losses(logits, targets).sum(), len(targets)

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
        """Sums over the batch, and the rows that `metrics` needs."""
        logits, targets = self._rows(model, batch)
        predicted, present = logits.sigmoid() > self.threshold, targets > 0.5
        return {
            "loss": _losses(logits, targets).double().sum(),
            "exact_match": (predicted == present).all(1).sum(),
            "predicted": predicted,
            "present": present,
        }

    def metrics(self, outputs: dict[str, torch.Tensor]) -> dict[str, float]:
        """F1 is twice the hits, over the labels predicted plus the labels present."""
        predicted, present = outputs["predicted"], outputs["present"]
        hits, totals = (predicted & present).sum(0).double(), predicted.sum(0) + present.sum(0)
        each = 2 * hits / totals.clamp(min=1)
        return {
            "f1": float(2 * hits.sum() / totals.sum().clamp(min=1)),
            "macro_f1": float(each.sum() / (totals > 0).sum().clamp(min=1)),
        }

    def predict(self, model: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
        """A row for each record: the columns of `evenstep eval --predictions`."""
        logits, targets = self._rows(model, batch)
        return {"target": targets, "probability": logits.sigmoid()}

    def _rows(self, model: nn.Module, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        logits, targets = _outputs_and_targets(model, batch, "task=multi_label", "multi_label")
        # Checked in validation only, since reading the answer makes a GPU wait.
        if not model.training and ((targets < 0) | (targets > 1)).any():
            raise UserError("task=multi_label needs targets from 0 to 1. Use task=regression.")
        return logits, targets


def _losses(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(1)


def _outputs_and_targets(
    model: nn.Module, batch: Any, task: str, label_type: str
) -> tuple[torch.Tensor, torch.Tensor]:
    """Both as float32 rows of one width. Broadcasting would hide a mismatch."""
    inputs, targets = batch
    outputs, rows = model(inputs).reshape(len(targets), -1), targets.reshape(len(targets), -1)
    if outputs.shape != rows.shape:
        are_classes = targets.ndim == 1 and not targets.is_floating_point()
        fix = (
            f"dataset.label_type={label_type}"
            if are_classes
            else f"model.num_classes={rows.shape[1]}"
        )
        raise UserError(
            f"{task} got {outputs.shape[1]} output(s) for each record, but {rows.shape[1]} "
            f"target(s).\nSet {fix}."
        )
    return outputs.float(), rows.float()
