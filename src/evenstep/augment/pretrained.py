"""How a pretrained model says that its images are to be prepared."""

from collections.abc import Callable
from typing import Any


def preprocessing_of(model: Any, channels: Callable[[], int]) -> dict[str, Any]:
    """From its `pretrained_cfg`, which is timm's convention, by the names of our keys."""
    declared = getattr(model, "pretrained_cfg", None) or {}
    names = {"crop_pct": "val_crop", "crop_mode": "val_mode", "interpolation": "interpolation"}
    found = {ours: declared[theirs] for theirs, ours in names.items() if declared.get(theirs)}
    if size := declared.get("input_size"):
        height, width = size[-2:]
        found["size"] = height if height == width else [height, width]
    for name in ("mean", "std"):
        if values := list(declared.get(name) or ()):
            found[name] = values if len(values) == channels() else [sum(values) / len(values)]
    return found
