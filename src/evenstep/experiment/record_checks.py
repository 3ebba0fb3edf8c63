"""Reads a few records before training, to find what would make the run unrepeatable."""

from contextlib import closing
from dataclasses import dataclass, field

from evenstep.experiment.trial import first_records
from evenstep.experiment.wiring import Experiment
from evenstep.loaders.workers import Workers
from evenstep.sources.digest import digest
from evenstep.sources.splits import is_iterable

_RECORDS = 4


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
    warnings = []
    if len(set(map(digest, batches))) > 1:
        warnings.append(
            "Reading the same records twice gave different data, so this run cannot be repeated "
            "or resumed exactly. Draw from torch, numpy.random, random, or a generator that the "
            "dataset makes in __init__, and keep no other state in __getitem__."
        )
    return Findings(feed.augment.describe_batch(batches[0]), warnings)
