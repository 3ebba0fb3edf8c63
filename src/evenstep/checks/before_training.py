"""Runs the checks of a new run, on rank 0."""

from dataclasses import dataclass, field

import numpy as np

from evenstep.checks.collectives import check_collectives
from evenstep.checks.flops import flops_per_record
from evenstep.checks.packing import check_packing
from evenstep.checks.records import check_repeatable
from evenstep.checks.samples import Sample, read_sample, spread_over
from evenstep.checks.sums import SumsCheck, check_batch_loss_sums
from evenstep.config.experiment import Experiment
from evenstep.rng import preserved_generators
from evenstep.sources.kinds import is_iterable
from evenstep.training.task import can_evaluate

_TRAINING_RECORDS, _VALIDATION_RECORDS = 12, 16


@dataclass(frozen=True)
class Findings:
    notes: list[str] = field(default_factory=list)  # for the plan
    sums: SumsCheck | None = None  # to try again after a validation
    flops_per_record: float | None = None


def check_before_training(experiment: Experiment, tries_the_model: bool = True) -> Findings:
    """It also raises what reading the first step would raise."""
    factory, pipeline = experiment.factory, experiment.pipeline
    with preserved_generators():
        first = pipeline.stream.sampler.records_at(np.arange(_TRAINING_RECORDS))
        train = read_sample(factory, "train", pipeline.feed, np.asarray(first).tolist())
        check_repeatable("train", train)
        notes = []
        if slots := range(min(len(train.records), 2)):
            notes = pipeline.feed.augment.describe_batch(train.batch(slots))
        val = _validation_sample(experiment, train)
        if not tries_the_model:
            return Findings(notes, None, flops_per_record(experiment, train))
        check_collectives(experiment, train)
        sums = SumsCheck(experiment, train, val)
        sums.run()
        check_batch_loss_sums(experiment, train)
        check_packing(experiment, (val or train).feed)
        return Findings(notes, sums, flops_per_record(experiment, train))


def _validation_sample(experiment: Experiment, train: Sample) -> Sample | None:
    """Of the first set. Without any, a test set may still be scored, so training records serve."""
    if not can_evaluate(experiment.task):
        return None
    factory, augment, samples = experiment.factory, train.feed.augment, []
    for name, dataset in experiment.splits.validated.items():
        split = name.replace("val/", "extra_val.")
        size = _VALIDATION_RECORDS if is_iterable(dataset) else len(dataset)
        feed = factory.feed(dataset, augment, False, _VALIDATION_RECORDS)
        samples.append(read_sample(factory, split, feed, spread_over(size, _VALIDATION_RECORDS)))
        check_repeatable(split, samples[-1])
    as_validated = factory.feed(train.feed.dataset, augment, False, _VALIDATION_RECORDS)
    return samples[0] if samples else Sample(as_validated, train.records, train.items)
