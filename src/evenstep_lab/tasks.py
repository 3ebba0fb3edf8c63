"""Tasks: the only code that looks inside a batch. `docs/own-code.md` has the interface."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from evenstep.errors import UserError

IGNORED = -100  # the label that torch's cross-entropy leaves out


class Classification:
    """Classifies (input, label) pairs with cross-entropy, and reports accuracy.

    Args:
        label_smoothing: Label smoothing for the training loss, from 0 to 1.
    """

    best_metric, best_mode = "val/accuracy", "max"

    def __init__(self, label_smoothing: float = 0.0) -> None:
        self.label_smoothing = label_smoothing

    def loss(self, model: nn.Module, batch: Any) -> tuple[torch.Tensor, torch.Tensor | int]:
        """The summed loss, and the number of records in the sum."""
        inputs, labels = batch
        _refuse_numbers(labels, validating=False)
        loss = functional.cross_entropy(
            model(inputs), labels, reduction="sum", label_smoothing=self.label_smoothing
        )
        return loss, _counted(labels)

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
        """Sums over the batch. They are added up over all ranks and divided by the records."""
        inputs, labels = batch
        _refuse_numbers(labels, validating=True)
        logits = model(inputs)
        return {
            "loss": functional.cross_entropy(logits, labels, reduction="none").double().sum(),
            "accuracy": (logits.argmax(1) == labels).sum(),
            "weight": (labels != IGNORED).sum(),
        }

    def predict(self, model: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
        """A row for each record: the columns of `evenstep eval --predictions`."""
        inputs, labels = batch
        confidence, prediction = model(inputs).float().softmax(1).max(1)
        return {"label": labels, "prediction": prediction, "confidence": confidence}


def _counted(labels: torch.Tensor) -> torch.Tensor | int:
    if labels.is_floating_point():
        return len(labels)
    if labels.is_cpu and labels.ndim == 1:  # for so few numbers, a list is ten times as fast
        return len(numbers := labels.tolist()) - numbers.count(IGNORED)
    return (labels != IGNORED).sum()


def _refuse_numbers(labels: torch.Tensor, validating: bool) -> None:
    """Cross-entropy would take them for probabilities, which only mixup's labels are."""
    if labels.is_floating_point() and (validating or labels[0].numel() == 1):
        raise UserError(
            "task=classification needs a class for each record, but the labels are numbers.\n"
            "Use task=regression or task=multi_label, or set dataset.label_type=class."
        )


class BatchHardTriplets:
    """Trains the model's outputs as embeddings, mining in the whole batch. Reports recall@1.

    Args:
        margin: How much farther than the hardest positive the hardest negative should be.
    """

    best_metric, best_mode = "val/recall_at_1", "max"

    def __init__(self, margin: float = 0.2) -> None:
        self.margin = margin

    def encode(self, model: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
        inputs, labels = batch
        return {"embedding": functional.normalize(model(inputs).float()), "label": labels}

    def batch_loss(self, model: nn.Module, encoded: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """The summed loss, and the number of anchors: records with a positive and a negative."""
        embeddings, labels = encoded["embedding"], encoded["label"]
        # In bf16, distances that are near each other would become equal.
        with torch.autocast("cuda" if labels.is_cuda else "cpu", enabled=False):
            distances = (2 - 2 * embeddings @ embeddings.T).clamp(min=1e-12).sqrt()
        alike = labels[:, None] == labels[None]
        positive = alike & ~torch.eye(len(labels), dtype=torch.bool, device=labels.device)
        farthest = distances.where(positive, 0).amax(1)
        nearest = distances.where(~alike, 2).amin(1)
        anchors = positive.any(1) & (~alike).any(1)
        return ((farthest - nearest + self.margin).relu() * anchors).sum(), anchors.sum()

    # Outputs with a row per record are gathered from all ranks and passed to `metrics`.
    evaluate = predict = encode

    def metrics(self, outputs: dict[str, torch.Tensor]) -> dict[str, float]:
        """Recall@1: the fraction of records whose nearest neighbour has the same label."""
        embeddings, labels, hits = outputs["embedding"], outputs["label"], 0
        for queries in torch.arange(len(labels)).split(1024):
            similarity = embeddings[queries] @ embeddings.T
            similarity[torch.arange(len(queries)), queries] = -torch.inf
            hits += int((labels[similarity.argmax(1)] == labels[queries]).sum())
        return {"recall_at_1": hits / len(labels)}


class MetricLearning(BatchHardTriplets):
    """The same, but it mines within each micro-batch, which gives easier negatives."""

    mixes_records = True

    def loss(self, model: nn.Module, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return self.batch_loss(model, self.encode(model, batch))
