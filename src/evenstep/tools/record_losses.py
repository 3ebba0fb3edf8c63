"""Each record's own loss. Only a task looks inside a batch, so it gets them one at a time."""

import math
from contextlib import closing
from typing import Any

import numpy as np
from torch import nn

from evenstep.config.experiment import Experiment
from evenstep.config.trial import Trial
from evenstep.errors import UserError
from evenstep.interfaces import class_name, overrides
from evenstep.reports.tables import aligned
from evenstep.rng import preserved_generators
from evenstep.samplers.stream import MicroBatch
from evenstep.tools.records import HEADINGS, record_rows
from evenstep.training.task import Task, has_batch_loss, summed_loss


def check_has_own_losses(task: Task) -> None:
    if task.mixes_records or has_batch_loss(task):
        raise UserError(f"{class_name(task)} compares records with each other")


def validation_loss(task: Task, model: nn.Module, batch: Any) -> dict[str, list[float]]:
    """Of a batch of one record, as an output for `Validation.gather`."""
    check_has_own_losses(task)
    outputs = task.evaluate(model, batch) or {}
    if "loss" in outputs:
        return {"loss": [_mean(outputs["loss"], outputs.get("weight", 1))]}
    if not overrides(task, Task, "loss"):
        raise UserError(f"{class_name(task)} gives no loss when it evaluates")
    return {"loss": [_mean(*summed_loss(task, task.loss, model, batch)[:2])]}


def print_record_losses(experiment: Experiment, step: int) -> None:
    """With the weights as they are now. It changes nothing, and no failure of it ends a replay."""
    positions = experiment.plan.ruler.positions(step)
    records = experiment.pipeline.stream.sampler.records_at(np.asarray(positions))
    try:
        losses = _training_losses(experiment, positions, records)
    except Exception as error:
        print(f"Note: There is no loss for each record: {cause_of(error)}.")
        return
    described = record_rows(experiment.splits.train, records)
    rows = [[*each.values(), *row] for each, row in zip(losses, described, strict=True)]
    rows.sort(key=lambda row: -math.inf if math.isnan(row[0]) else -row[0])
    print(f"Each record of step {step:,} alone, in eval mode, with the weights before that step:")
    print(aligned([*losses[0], *HEADINGS], rows))


def cause_of(error: Exception) -> str:
    text = str(error) if isinstance(error, UserError) else repr(error)
    return text.partition("\n")[0].rstrip(".")


def _training_losses(
    experiment: Experiment, positions: range, records: np.ndarray
) -> list[dict[str, float]]:
    factory, found = experiment.factory, []
    check_has_own_losses(experiment.task)
    if factory.is_sharded:
        raise UserError("the model is sharded. Add launch.nproc=1")
    singles = [
        MicroBatch(positions[n : n + 1], records[n : n + 1], positions.start)
        for n in range(len(positions))
    ]
    with preserved_generators(), closing(factory.loader(experiment.pipeline.feed)) as loader:
        trial = Trial.copying(factory, experiment.model, experiment.task, "each record's loss")
        trial.forward.eval()
        for micro_batch, batch in loader.batches(singles):
            by_phase = trial.losses(batch, micro_batch.positions.start, sets_modes=False)
            found.append({phase or "loss": _mean(*each[:2]) for phase, each in by_phase.items()})
    return found


def _mean(loss: Any, weight: Any) -> float:
    return float(loss) / float(weight) if weight else 0.0
