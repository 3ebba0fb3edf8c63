"""Trains a run's steps again, and leaves its folder alone. For `replay` and `diff --why`."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from evenstep.checkpoints.files import Checkpoints, read_checkpoint
from evenstep.checks.records import data_of
from evenstep.clock import Plateau
from evenstep.config.experiment import Experiment, build_experiment, build_trainer
from evenstep.config.factory import Factory
from evenstep.config.job import Job
from evenstep.config.saved import SavedRun
from evenstep.config.trained_on import read_trained_on
from evenstep.config.trust import is_own
from evenstep.distributed.batch_norm import batch_norms
from evenstep.distributed.ranks import Ranks, pick_device
from evenstep.environment import environment
from evenstep.errors import UserError
from evenstep.runs.fork import inherit
from evenstep.samplers.slicing import Slicing
from evenstep.tracking.provenance import lasting_attempts
from evenstep.tracking.saved_code import copy_of
from evenstep.training.step import StepBatch
from evenstep.training.trainer import Trainer
from evenstep.user_code import COPY


def with_saved_code(saved: SavedRun, step: int, trusts: bool) -> AbstractContextManager[None]:
    """Inside, imports get the code that trained that step. Call it before any is imported."""
    attempt = lasting_attempts(saved.metadata, step, step)[-1]
    copy = copy_of(saved.folder, attempt) if "code" in attempt else None
    if copy is None or not all((copy / path).is_file() for path in attempt["code"]["digests"]):
        raise UserError(
            f"{saved.folder} does not hold its code. It is older than code/, or a mirror's copy, "
            "or files were deleted.\nCheck its commit out, and use today's code."
        )
    if not (trusts or is_own(saved.folder)):
        raise UserError(
            f"{saved.folder} is from elsewhere or edited, and this would run the code in {copy}.\n"
            "If you trust it, add --trust. Once is enough."
        )
    return environment({COPY: str(copy)})


def device_for(saved: SavedRun, job: Job) -> torch.device:
    """The kind that the run had, if there is one at hand."""
    kinds = job.config["launch"]["device"], saved.folder.read("plan").get("device")
    return pick_device("cpu" if "cpu" in kinds else "auto")


@dataclass(frozen=True, kw_only=True)
class _AllRanks(Slicing):
    """Gives one process every rank's micro-batches, cut as they were at the time."""

    world_sizes: list[tuple[int, int]]  # from each position on

    def deal(self, positions: range, rank: int) -> list[range]:
        size = [size for start, size in self.world_sizes if start <= positions.start][-1]
        then = Slicing(size, self.micro_batch_size, self.group_size)
        return [each for other in range(size) for each in then.deal(positions, other)]


@dataclass(frozen=True)
class Recomputation:
    saved: SavedRun
    experiment: Experiment
    trainer: Trainer

    def start_from(self, checkpoint: Path | None) -> str:
        """None is where the run started. Returns that place, in words."""
        trainer, experiment = self.trainer, self.experiment
        if checkpoint is not None:
            trainer.restore(read_checkpoint(checkpoint), checkpoint)
            return checkpoint.name
        if experiment.settings.parent.run is None:
            return "the start"
        state, origin, _ = inherit(experiment, data_of(experiment.factory))
        is_skipping = experiment.settings.parent.checkpoint is None  # any earlier one then serves
        if origin["step"] != self.saved.metadata["parent"]["step"] and not is_skipping:
            raise UserError(
                f"{origin['run']} has trained on since this run was forked from it, so the start "
                "is gone.\nName a step after one of this run's own checkpoints."
            )
        if state is not None:
            trainer.restore(state)
        return "the start" if state is None else "the parent's checkpoint"

    def steps(
        self,
        last: int,
        around: Callable[[StepBatch], AbstractContextManager[object]],
        validates: bool = False,
    ) -> Iterator[tuple[int, dict[str, float], dict[str, float]]]:
        """Yields each step with its losses, and the scores of any validation."""
        trainer, plan = self.trainer, self.trainer.plan
        # Validation changes the training only through these.
        validates |= bool(trainer.hooks.methods["after_validation"])
        validates |= isinstance(trainer.lr_curve, Plateau)
        trainer.start()
        if validates and trainer.step == 0 and plan.validates_first:
            trainer.validate()
        elif validates and trainer.validation_pending:
            trainer.take_scores(trainer.validate())
        trainer.batches.start(trainer.step)
        slicing, ranks = trainer.batches.stream.slicing, range(trainer.ranks.world_size)
        for step in range(trainer.step + 1, last + 1):
            trainer.before_step(step)
            positions = plan.ruler.positions(step)
            counts = [len(slicing.deal(positions, rank)) for rank in ranks]
            batch = StepBatch(step, trainer.batches, counts, len(positions), next_log=0)
            with around(batch := batch.kept(trainer.ranks.rank)):
                trainer.update(batch)
                losses: dict[str, float] = {}
                for name, phase in zip(trainer.loss_names, trainer.phases, strict=True):
                    phase.losses.read_back()
                    losses.update((name, loss) for _, loss in phase.losses.take_history())
                trainer.after_step(step)
            is_due = validates and (plan.validation.fires_at(step) or trainer.stopped)
            if scores := trainer.validate() if is_due else {}:
                trainer.take_scores(scores)
            yield step, losses, scores


@contextmanager
def recomputing(saved: SavedRun, job: Job, ranks: Ranks, step: int) -> Iterator[Recomputation]:
    """On as many threads as trained that step, since they decide how sums round."""
    with ExitStack() as cleanup:
        scratch = cleanup.enter_context(tempfile.TemporaryDirectory())  # for hooks that write
        cleanup.enter_context(job.in_workdir())
        trained_on = read_trained_on(replace(job, folder=str(saved.folder.path)), is_saved=True)
        factory = Factory(replace(job, folder=scratch), ranks, trained_on=trained_on)
        cleanup.callback(factory.close)
        cleanup.callback(torch.set_num_threads, threads := torch.get_num_threads())
        attempt = lasting_attempts(saved.metadata, step, step)[-1]
        torch.set_num_threads(min(attempt.get("threads", threads), 1024))
        cleanup.enter_context(factory.torch_switches())
        experiment = build_experiment(factory)
        if ranks.world_size == 1:
            experiment = _on_one_process(experiment, saved)
        trainer = build_trainer(experiment)
        cleanup.callback(trainer.batches.close)
        yield Recomputation(saved, experiment, trainer)


def checkpoint_before(saved: SavedRun, step: int) -> Path | None:
    found = Checkpoints(saved.folder.path).readable().items()
    return next((path for path, state in reversed(found) if state["step"] < step), None)


def _on_one_process(experiment: Experiment, saved: SavedRun) -> Experiment:
    pipeline, ruler, settings = experiment.pipeline, experiment.plan.ruler, experiment.settings
    attempts = lasting_attempts(saved.metadata)
    sizes = [(ruler.positions(each["step"] + 1).start, each["world_size"]) for each in attempts]
    has_norms = any(map(batch_norms, experiment.modes.roots.values()))
    if settings.syncs_batchnorm and has_norms and max(size for _, size in sizes) > 1:
        if settings.micro_batch_size:
            raise UserError(
                "with sync_batchnorm=true and micro_batch_size, BatchNorm's batch followed the "
                "ranks, and one process cannot repeat that.\nReplay it on the run's own ranks."
            )
        print(
            "Note: One pass stands in for the ranks', which shared BatchNorm's statistics. It "
            "draws other random numbers, so with dropout the losses are only near the run's."
        )
        return experiment
    slicing = _AllRanks(**vars(pipeline.stream.slicing), world_sizes=[(0, sizes[0][1]), *sizes])
    stream = replace(pipeline.stream, slicing=slicing)
    return replace(experiment, pipeline=replace(pipeline, stream=stream))
