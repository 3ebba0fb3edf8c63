"""Checks that need the data or the model, made before the first step."""

import copy

import numpy as np
import torch
from torch import nn

from evenstep.errors import SharedError, UserError
from evenstep.experiment.wiring import Experiment
from evenstep.interfaces import original, with_defaults
from evenstep.samplers.stream import MicroBatch
from evenstep.training.task import Task, TaskForward

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def preflight(experiment: Experiment) -> None:
    """What one process can check alone. `evenstep plan` runs it too."""
    experiment.lr_curve(1)
    experiment.settings.param_groups.of(experiment.model, 1.0)
    _check_batch_norm_on_one_record(experiment)


def check_ranks_agree(experiment: Experiment) -> None:
    ranks, probe = experiment.factory.ranks, None
    if ranks.world_size == 1:
        return
    with ranks.share_errors():
        probe = experiment.pipeline.loader.probe()
    first, *others = ranks.all_gather([probe, experiment.pipeline.fingerprint])
    if any(other != first for other in others):
        raise SharedError(
            "the ranks do not see the same records in the same order.\nThe dataset and the "
            "sampler must not split or seed themselves by rank: evenstep slices for them."
        )


def _check_batch_norm_on_one_record(experiment: Experiment) -> None:
    """BatchNorm cannot train on one value a channel. Only a trial shows if it would get one."""
    factory, pipeline, ruler = experiment.factory, experiment.pipeline, experiment.plan.ruler
    slicing = pipeline.stream.slicing
    sizes = [n for batch in ruler.batch_sizes for rank in slicing.sizes(batch) for n in rank]
    if 1 not in sizes or not any(isinstance(m, BATCH_NORMS) for m in experiment.model.modules()):
        return
    records = pipeline.stream.sampler.records_at(np.arange(1))
    loader = factory.loader(pipeline.feed)
    ((_, batch),) = loader.batches([MicroBatch(range(1), records, 0)])
    loader.close()
    model, task = copy.deepcopy((experiment.model, original(experiment.task)))
    forward = TaskForward(model, with_defaults(task, Task, "task"), False)
    try:
        with torch.no_grad():
            forward.to(factory.ranks.device).train()([batch])
    except ValueError as error:
        if "more than 1 value" not in str(error):
            raise
        is_short = all(1 not in rank for rank in slicing.sizes(ruler.batch_size))
        fix = "Use schedule.last_batch=carry or drop." if is_short else "Change either of them."
        cause = "schedule.last_batch=short" if is_short else "batch_size with micro_batch_size"
        raise UserError(
            f"{cause} leaves a micro-batch of one record on {slicing.world_size} rank(s), which "
            f"the model's BatchNorm cannot train on.\n{fix}"
        ) from error
