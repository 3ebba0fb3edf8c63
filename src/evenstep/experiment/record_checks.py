"""Reads a few records before training, to find what would make the run wrong or unrepeatable."""

from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from evenstep.experiment.trial import first_records, trial_copy, trial_losses
from evenstep.experiment.wiring import Experiment
from evenstep.interfaces import class_name
from evenstep.loaders.workers import Workers
from evenstep.samplers.stream import MicroBatch
from evenstep.sources.digest import digest
from evenstep.sources.splits import is_iterable
from evenstep.training.modes import Modes
from evenstep.training.modules import roots_of

_RECORDS = 4
_MOST_PARAMETERS = 3 * 10**8  # of a model that is copied for a mere warning


@dataclass(frozen=True)
class Findings:
    """For the plan."""

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def check_records(experiment: Experiment) -> Findings:
    """It raises what the first step would raise."""
    pipeline, feed = experiment.pipeline, experiment.pipeline.feed
    if is_iterable(feed.dataset):  # its loader tries it out itself
        return Findings()
    # In workers if training uses them: a file that a dataset opens on first use must not be open
    # in this process when they fork.
    workers = pipeline.loader.workers if isinstance(pipeline.loader, Workers) else 0
    experiment.factory.loaders.append(loader := Workers(feed, workers=workers, prefetch=1))
    same = [first_records(pipeline, _RECORDS)] * (max(workers, 1) + 1)
    with closing(loader):
        batches = [batch for _, batch in loader.batches(same)]
        warnings = _warn_of_means(experiment, loader)
    if len(set(map(digest, batches))) > 1:
        warnings.append(
            "Reading the same records twice gave different data, so this run cannot be repeated "
            "or resumed exactly. Draw from torch, numpy.random, random, or a generator that the "
            "dataset makes in __init__, and keep no other state in __getitem__."
        )
    return Findings(feed.augment.describe_batch(batches[0]), warnings)


def _warn_of_means(experiment: Experiment, loader: Workers) -> list[str]:
    """A sum grows when the same records are repeated, and a mean does not."""
    model, task = experiment.model, experiment.task
    size = len(first_records(experiment.pipeline).records)
    if task.mixes_records or sum(p.numel() for p in model.parameters()) > _MOST_PARAMETERS:
        return []
    few = first_records(experiment.pipeline, 2 if size >= 8 else 1)
    repeats = 8 if size >= 16 else 4
    records = np.tile(few.records, repeats)
    many = MicroBatch(range(len(records)), records, 0)
    try:
        forward = trial_copy(model, task, "a trial")
        Modes(roots_of(forward.model, forward.task), experiment.settings.keep_in_eval).train()
        batches = [batch for _, batch in loader.batches([few, many])]
        once, repeated = (trial_losses(forward, experiment.factory, each) for each in batches)
    except Exception:  # the task may need gradients or its hooks; a real mistake shows at step 1
        return []
    return [
        f"{class_name(task)}'s {'loss' if phase is None else f'phase {phase}'} looks like a mean: "
        f"it is {loss:.4g} for {len(few.records)} record(s), and {repeated[phase]:.4g} for "
        f"{repeats} times as many. A sum is due, or the gradient is too small. For a mean, return "
        "evenstep.training.from_mean(loss, len(labels))."
        for phase, loss in once.items()
        if loss and 0.5 < repeated[phase] / loss < 1.8
    ]
