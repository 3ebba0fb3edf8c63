"""A loss that runs a collective of its own must mean the same on any number of ranks."""

from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from evenstep.checks.samples import Sample
from evenstep.config.experiment import Experiment
from evenstep.config.trial import Trial
from evenstep.distributed.ranks import without_process_group
from evenstep.interfaces import class_name
from evenstep.refusals import refuse
from evenstep.sources.kinds import length_of
from evenstep.training.task import has_batch_loss


class _StopsAtACollective(TorchFunctionMode):
    """Before it starts, since the other ranks are not here."""

    name: str | None = None

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if "c10d" in (getattr(function, "__module__", None) or ""):
            self.name = function.__name__
            raise RuntimeError("a trial runs no collective")
        return function(*args, **(kwargs or {}))


def check_collectives(experiment: Experiment, train: Sample) -> None:
    """With one pass for each rank, a collective sees the whole batch. With any other cut, not."""
    task, ruler = experiment.task, experiment.plan.ruler
    if experiment.factory.ranks.world_size == 1 or not train.records:
        return
    if any(isinstance(each, nn.SyncBatchNorm) for each in experiment.model.modules()):
        return
    cut = experiment.pipeline.stream.slicing.sizes
    counts = {len(own) for size in ruler.full_sizes for own in cut(size)}
    is_whole = counts == {1} and not experiment.settings.exact and not has_batch_loss(task)
    is_even = all(len({*map(tuple, cut(size))}) == 1 for size in ruler.batch_sizes)
    name = None if is_whole and is_even else _first_collective(experiment, train, False)
    if name and not is_whole:
        cause = "on each micro-batch. So what it computes would depend on the number of ranks"
    elif name and "gather" in name:
        cause = "on shares of the batch that differ in size, where it would fail"
    elif not _validates_in_step(experiment) and _first_collective(experiment, train, True):
        cause = "in validation. It would hang, since the ranks score different numbers of records"
    else:
        return
    fix = (
        "Remove it: batch_loss gets the rows of all ranks."
        if has_batch_loss(task)
        else "Write the loss as encode(model, batch) and batch_loss(model, encoded), which gets "
        "the whole batch."
    )
    refuse("ranks", f"{class_name(task)} runs a collective, such as an all-gather, {cause}.\n{fix}")


def _first_collective(experiment: Experiment, train: Sample, validating: bool) -> str | None:
    mode, ranks = _StopsAtACollective(), experiment.factory.ranks
    # It says that there are other ranks, and fails at what the mode cannot see, such as a barrier.
    world = SimpleNamespace(rank=lambda: ranks.rank, size=lambda: ranks.world_size)
    with Trial.of(experiment) as trial, suppress(Exception):  # any other mistake shows later
        batch, forward = train.small_batch(), trial.forward
        trial.modes.train()
        with trial.calling(0, autocasts=True), without_process_group(world), mode:
            if validating:
                forward.eval().interface.evaluate(forward.model, batch)
            else:
                for phase in forward.phases or [None]:
                    forward.loss(batch, phase)
    return mode.name


def _validates_in_step(experiment: Experiment) -> bool:
    """Whether all ranks score as many batches, of one size."""
    together = experiment.factory.val_batch_size * experiment.factory.world_size
    lengths = map(length_of, experiment.splits.validated.values() if experiment.validations else ())
    return all(length is not None and length % together == 0 for length in lengths)
