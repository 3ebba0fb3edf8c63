"""Tasks: the only code that looks inside a batch. `docs/own-code.md` has the interface."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional


class Classification:
    """(input, label) pairs, with cross-entropy."""

    best_metric, best_mode = "val/accuracy", "max"

    def __init__(self, label_smoothing: float = 0.0) -> None:
        self.label_smoothing = label_smoothing

    def loss(self, model: nn.Module, batch: Any) -> tuple[torch.Tensor, int]:
        """The summed loss, and what it is summed over."""
        inputs, labels = batch
        loss = functional.cross_entropy(
            model(inputs), labels, reduction="sum", label_smoothing=self.label_smoothing
        )
        return loss, len(labels)

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
        """Sums over the batch. They are added up over all ranks and divided by the records."""
        inputs, labels = batch
        logits = model(inputs)
        return {
            "loss": functional.cross_entropy(logits, labels, reduction="none").double().sum(),
            "accuracy": (logits.argmax(1) == labels).sum(),
        }
