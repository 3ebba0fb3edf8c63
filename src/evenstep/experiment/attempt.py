"""One attempt on one rank: from a start or a resume until the run finishes, stops or fails."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from evenstep.config.job import Job, Outcome
from evenstep.distributed.ranks import Ranks
from evenstep.errors import SharedError
from evenstep.experiment.factory import Factory
from evenstep.experiment.fork import inherit
from evenstep.experiment.outcome import already_finished, train_to_outcome
from evenstep.experiment.plan_summary import summarize
from evenstep.experiment.preflight import check_ranks_agree, preflight
from evenstep.experiment.resume import ResumeState, check_checkpoint, find_resume_state
from evenstep.experiment.run_files import start_tracking
from evenstep.experiment.wiring import Experiment, build_experiment, build_run
from evenstep.tracking.console import Console
from evenstep.tracking.run_folder import RunFolder
from evenstep.training.determinism import deterministic_algorithms
from evenstep.training.run import Run


def run_attempt(job: Job, ranks: Ranks) -> Outcome:
    with ExitStack() as cleanup:
        folder = RunFolder(Path(job.folder))
        cleanup.enter_context(job.in_workdir())
        factory = Factory(job, ranks)
        cleanup.callback(factory.close)
        resume = _lock_and_read(folder, job, ranks, cleanup)
        if resume.finished is not None:
            return already_finished(resume.finished, folder, ranks)
        if factory.settings.deterministic:
            cleanup.enter_context(deterministic_algorithms())

        experiment, plan = _build_on_local_rank_zero_first(factory)
        inherited = _check_or_inherit(experiment, folder, resume)
        run = build_run(experiment, Console(folder.log if ranks.is_rank_zero else None, job.live))
        cleanup.callback(run.batches.close)
        _restore(run, resume.checkpoint or inherited)
        run.checkpoints.last_step = resume.last_step
        check_ranks_agree(experiment)

        ranks.barrier()  # after it every rank can save, so a stop signal may wait for a save
        with run.stop.listening():
            with ranks.share_errors():
                if ranks.is_rank_zero:
                    start_tracking(experiment, run, folder, plan, resume)
            # `last.pt` must be where the run resumes from, and not a parent's or an older file.
            fell_back = resume.checkpoint is not None and resume.last_step is None
            return train_to_outcome(experiment, run, folder, fell_back or inherited is not None)


def _lock_and_read(folder: RunFolder, job: Job, ranks: Ranks, cleanup: ExitStack) -> ResumeState:
    resume = ResumeState()
    with ranks.share_errors():
        if ranks.is_rank_zero:
            cleanup.enter_context(folder.locked())
            resume = find_resume_state(folder, job)
    # Broadcast rather than read by each rank, since the other nodes may not see the folder.
    return ResumeState(**ranks.broadcast(vars(resume)))


def _build_on_local_rank_zero_first(factory: Factory) -> tuple[Experiment, dict[str, Any]]:
    """One rank on each node downloads and indexes the data, and the rest then find it done."""
    for goes_first in (True, False):
        with factory.ranks.share_errors():
            if (factory.ranks.local_rank == 0) == goes_first:
                experiment = build_experiment(factory)
                preflight(experiment)
                plan = summarize(experiment)
                for loader in factory.loaders:
                    loader.prepare()
    return experiment, plan


def _check_or_inherit(
    experiment: Experiment, folder: RunFolder, resume: ResumeState
) -> dict[str, Any] | None:
    """Checks the run's own checkpoint or, if it has none, returns what a fork starts from."""
    ranks, inherited = experiment.factory.ranks, None
    with ranks.share_errors():
        if ranks.is_rank_zero and resume.checkpoint is not None:
            resume.notes += check_checkpoint(experiment, folder, resume.checkpoint)
        elif ranks.is_rank_zero and experiment.settings.parent.run is not None:
            inherited, resume.metadata["parent"], notes = inherit(experiment)
            resume.notes += notes
    return ranks.broadcast(inherited)


def _restore(run: Run, state: dict[str, Any] | None) -> None:
    if state is not None:
        try:
            run.load_state_dict(run.state_dict() | state)
        except (RuntimeError, ValueError) as error:
            raise SharedError(f"the checkpoint does not fit the model: {error}") from error
