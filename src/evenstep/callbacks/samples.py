"""`callbacks=samples`."""

from typing import Any

import torch
from torch import nn

from evenstep.clock.durations import DurationText, parse_duration
from evenstep.errors import UserError
from evenstep.interfaces import overrides
from evenstep.rng import preserved_generators, seed_globals
from evenstep.sources.images import input_of
from evenstep.tracking.picture import as_image, grid
from evenstep.training import Context, Task


class Samples:
    """Logs the task's `draw` as `samples`, or else a few images with their predicted classes.

    The records and the random numbers are the same each time, so only the model changes.

    Args:
        every: How often. None is whenever the schedule validates.
        ema: Whether to use the averaged weights, if the run keeps them.
    """

    def __init__(self, every: DurationText | None = None, ema: bool = True) -> None:
        if every is not None:
            parse_duration("callbacks.samples.every", every)
        self.every, self.ema = every, ema

    def on_start(self, context: Context) -> None:
        if not any(overrides(context.task, Task, name) for name in ("draw", "predict")):
            raise UserError(_NEEDS)

    def after_step(self, context: Context) -> None:
        is_due = context.every(self.every) if self.every else context.validates
        if context.rank != 0 or not is_due:
            return
        ema = context.ema if self.ema else None
        gpus = [context.device] if context.device.type == "cuda" else []
        with preserved_generators(), torch.random.fork_rng(gpus), context.evaluating():
            batch = context.sample_batch
            seed_globals(0, "samples", 0, context.device)
            context.log_image(
                "samples", _drawn(context, context.model if ema is None else ema, batch)
            )


_NEEDS = (
    "callbacks=samples needs a task with draw(model, batch), or images and a task whose predict "
    "gives a `prediction` for each."
)


def _drawn(context: Context, model: nn.Module, batch: Any) -> Any:
    task: Any = context.task
    if overrides(task, Task, "draw"):
        return task.draw(model, batch)
    images, outputs = input_of(batch), task.predict(model, batch)
    if getattr(images, "ndim", 0) != 4 or "prediction" not in outputs:
        raise UserError(_NEEDS)

    def text(value: Any) -> str:
        value = value.tolist() if torch.is_tensor(value) else value
        if isinstance(value, float):
            return f"{value:.3g}"
        return context.classes[value] if context.classes and type(value) is int else str(value)

    captions = list(map(text, outputs["prediction"]))
    if "label" in outputs and context.classes:
        labels = map(text, outputs["label"])
        captions = [a if a == b else f"{a}, not {b}" for a, b in zip(captions, labels, strict=True)]
    return grid([as_image(each, "samples") for each in context.denormalize(images)], captions)
