"""A dataset's labels and class names, from torchvision's `targets` and `classes` attributes."""

from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from evenstep.errors import UserError
from evenstep.sources.dataset import about


def targets_of(dataset: Any) -> np.ndarray | None:
    """One class label for each record, or None if the dataset does not list them."""
    targets = about(dataset).targets
    if targets is None:
        return _inherited_targets(dataset)
    if hasattr(dataset, "__len__") and len(targets) != len(dataset):
        raise UserError(
            f"{type(dataset).__name__} has {len(dataset)} records but {len(targets)} targets.\n"
            "Its `targets` must hold one label for each record."
        )
    return _class_labels(targets)


def target_width(dataset: Any) -> int | None:
    """How many numbers each record's target has, or None if the targets are classes or unknown."""
    if (targets := about(dataset).targets) is None:
        if isinstance(dataset, Subset):
            return target_width(dataset.dataset)
        if isinstance(dataset, ConcatDataset):
            widths = set(map(target_width, dataset.datasets))
            return widths.pop() if len(widths) == 1 else None
        if not (isinstance(dataset, TensorDataset) and len(dataset.tensors) == 2):
            return None
        targets = dataset.tensors[1].cpu()
    try:
        numbers = np.asarray(targets)
    except (ValueError, TypeError):
        return None
    if numbers.ndim == 1:
        return 1 if numbers.dtype.kind == "f" else None
    if numbers.ndim != 2:
        return None
    # Rows of other whole numbers are more likely tokens or classes than amounts.
    is_flags = numbers.dtype.kind in "iub" and numbers.shape[1] > 1 and numbers.max() <= 1
    return numbers.shape[1] if numbers.dtype.kind == "f" or is_flags else None


def classes_of(dataset: Any) -> list[str] | None:
    if (classes := about(dataset).classes) is not None:
        return [str(name) for name in classes]
    if isinstance(dataset, ConcatDataset):
        return next(filter(None, map(classes_of, dataset.datasets)), None)
    return classes_of(dataset.dataset) if isinstance(dataset, Subset) else None


def _inherited_targets(dataset: Any) -> np.ndarray | None:
    if isinstance(dataset, Subset):
        whole = targets_of(dataset.dataset)
        return None if whole is None else whole[np.asarray(dataset.indices)]
    if isinstance(dataset, ConcatDataset):
        parts = [labels for part in dataset.datasets if (labels := targets_of(part)) is not None]
        return np.concatenate(parts) if len(parts) == len(dataset.datasets) else None
    if isinstance(dataset, TensorDataset) and len(dataset.tensors) == 2:
        return _class_labels(dataset.tensors[1].cpu())
    return None


def _class_labels(targets: Any) -> np.ndarray | None:
    try:
        labels = np.asarray(targets)
    except (ValueError, TypeError):  # boxes, masks and the like
        return None
    return labels if labels.ndim == 1 and labels.dtype.kind in "iubUS" else None
