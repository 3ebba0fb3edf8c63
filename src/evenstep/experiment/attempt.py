"""One attempt on one rank: from a start or a resume until the run finishes, stops or fails."""

import copy
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from evenstep.clock.durations import wall_time
from evenstep.config.hydra_runtime import configure_logging
from evenstep.config.job import Job, Outcome
from evenstep.distributed.ranks import Ranks
from evenstep.errors import SharedError
from evenstep.experiment.checks.before_training import Findings, check_before_training
from evenstep.experiment.checks.records import data_of
from evenstep.experiment.factory import Factory
from evenstep.experiment.fork import inherit
from evenstep.experiment.mirrored import mirror_of, resume_with_mirror
from evenstep.experiment.outcome import (
    already_finished,
    explained_errors,
    give_up,
    train_to_outcome,
)
from evenstep.experiment.plan_summary import summarize
from evenstep.experiment.preflight import check_ranks_agree, preflight
from evenstep.experiment.pruning import pruning_check
from evenstep.experiment.resume import (
    ResumeState,
    check_checkpoint,
    check_finished_data,
    find_resume_state,
    take_over,
)
from evenstep.experiment.run_files import start_tracking
from evenstep.experiment.wiring import Experiment, build_experiment, build_run
from evenstep.imports import import_optimizers
from evenstep.sources.contents import Contents
from evenstep.tracking.console import Console
from evenstep.tracking.mirror import Mirror
from evenstep.tracking.output import RunLog, showing_logs, teeing
from evenstep.tracking.run_folder import RunFolder
from evenstep.training.restoring import for_this_rank
from evenstep.training.run import Run
from evenstep.training.watchdog import Watchdog


def run_attempt(job: Job, ranks: Ranks, on_hang: Callable[[Exception], None]) -> Outcome:
    """`on_hang` is called from another thread, and must end the process."""
    with ExitStack() as cleanup:
        folder, log = RunFolder(Path(job.folder)), cleanup.enter_context(closing(RunLog()))
        console = Console(log if ranks.is_rank_zero else None, job.live, job.side_by_side)
        cleanup.enter_context(job.in_workdir())
        mirror = mirror_of(job, folder, console.info) if ranks.is_rank_zero else None
        resume = _lock_and_read(folder, job, ranks, mirror, cleanup)
        job = job.continuing(resume.accept, resume.commits)
        cleanup.enter_context(job.in_workdir())
        factory = cleanup.enter_context(closing(Factory(job, ranks)))
        factory.trained_on = np.asarray(resume.trained_on).view(np.uint64)
        if resume.finished is not None:
            with ranks.share_errors():
                if ranks.is_rank_zero:
                    check_finished_data(factory, folder)
            return already_finished(resume.finished, resume.notes, folder, job, ranks)
        cleanup.enter_context(teeing(log, f"[{job.name}] " if job.side_by_side else ""))
        if not configure_logging(job.hydra):
            cleanup.enter_context(showing_logs(log, job.hydra["verbose"]))
        import_optimizers()
        cleanup.enter_context(factory.torch_switches())
        watchdog = Watchdog(ranks, job.deadline, on_hang)
        cleanup.enter_context(watchdog.watching())
        cleanup.enter_context(explained_errors(factory))

        experiment, data = _build_on_local_rank_zero_first(factory, resume)
        watchdog.beat()
        watchdog.stall_limit = wall_time("launch.stall_limit", factory.settings.launch.stall_limit)
        watchdog.loader_activity = lambda: next(
            filter(None, (each.activity() for each in factory.loaders)), None
        )
        plan, inherited, findings = _plan_and_check(experiment, folder, resume, data)
        run = build_run(experiment, console, watchdog)
        if findings.sums is not None and findings.sums.undecided and factory.shards == 1:
            run.check_sums = findings.sums.retry
        if job.trial is not None:
            run.should_prune = _pruning(job, ranks)
        cleanup.callback(run.batches.close)
        cleanup.callback(run.saver.join)
        is_fork = ranks.broadcast(inherited is not None)
        if resume.has_checkpoint or is_fork:
            restore(run, resume.checkpoint or inherited, resume.path)
        resume.checkpoint = inherited = None  # which unmaps the file
        run.data, run.saver.checkpoints.last_step = data, resume.last_step
        run.saver.check_writers_see_the_folder()
        run.check_state_is_loadable()
        check_ranks_agree(experiment)

        ranks.barrier()  # after it every rank can save, so a stop signal may wait for a save
        with run.stop.listening():
            with ranks.share_errors():
                if ranks.is_rank_zero:
                    with folder.writing():
                        run.saver.mirror = mirror
                        log.open(folder.log)
                        start_tracking(experiment, run, folder, plan, resume)
                    watchdog.give_up = lambda error: give_up(run, folder, error, on_hang)
            if not ranks.is_rank_zero:
                log.open(folder.log if folder.log.exists() else None)
            # `last.pt` must be where the run resumes from, and not a parent's or an older file.
            fell_back = resume.has_checkpoint and resume.last_step is None
            return train_to_outcome(experiment, run, folder, fell_back or is_fork)


def _pruning(job: Job, ranks: Ranks) -> Callable[[int, float | None], bool]:
    if not ranks.is_rank_zero:
        return lambda *_: False
    return pruning_check(Path(job.sweep or ""), job.trial or 0, job.config["search"]["pruner"])


def _lock_and_read(
    folder: RunFolder, job: Job, ranks: Ranks, mirror: Mirror | None, cleanup: ExitStack
) -> ResumeState:
    resume = ResumeState()
    with ranks.share_errors():
        if ranks.is_rank_zero:
            cleanup.enter_context(folder.locked())
            if mirror is None:
                resume = find_resume_state(folder, job)
            else:
                resume = resume_with_mirror(mirror, job)
            take_over(resume, folder, job)
            folder.remove_partial_files()
    # Broadcast rather than read by each rank, since the other nodes may not see the folder.
    shared = ranks.broadcast(vars(resume) | {"checkpoint": None, "path": None})
    return resume if ranks.is_rank_zero else ResumeState(**shared)


def _build_on_local_rank_zero_first(
    factory: Factory, resume: ResumeState
) -> tuple[Experiment, Contents]:
    """One rank on each node downloads and indexes the data, and the rest then find it done."""
    data: Contents = {}
    for goes_first in (True, False):
        with factory.ranks.share_errors():
            if (factory.ranks.local_rank == 0) == goes_first:
                experiment = build_experiment(factory)
                if resume.bookmark is not None:
                    experiment.pipeline.loader.bookmark = resume.bookmark
                preflight(experiment)
                for loader in factory.loaders:
                    loader.prepare()
                if factory.ranks.is_rank_zero:
                    data = data_of(factory)
    return experiment, data


def _plan_and_check(
    experiment: Experiment, folder: RunFolder, resume: ResumeState, data: Contents
) -> tuple[dict[str, Any], dict[str, Any] | None, Findings]:
    """On rank 0: the plan, and what a fork starts from if it has no checkpoint yet."""
    ranks, plan, inherited, findings = experiment.factory.ranks, {}, None, Findings()
    with ranks.share_errors():
        if ranks.is_rank_zero and resume.checkpoint is not None:
            resume.notes += check_checkpoint(experiment, folder, resume, data)
            plan = summarize(experiment, findings)
        elif ranks.is_rank_zero:
            findings = check_before_training(experiment)
            plan = summarize(experiment, findings)
            if experiment.settings.parent.run is not None:
                inherited, resume.metadata["parent"], notes = inherit(experiment, data)
                resume.notes += notes
    return plan, inherited, findings


def restore(run: Run, state: dict[str, Any] | None, path: Path | None = None) -> None:
    """Every rank calls it, with rank 0's state. It may lack keys, and a fork's may lack weights."""
    own, state = run.state_dict(), for_this_rank(state, path, run.learner)
    for key in state.pop("partial", ()):
        weights = copy.copy(own[key])  # which keeps the modules' versions
        weights.update(state[key])
        state[key] = weights
    try:
        run.load_state_dict(own | state)
    except (RuntimeError, ValueError, AttributeError) as error:
        raise SharedError(f"the checkpoint does not fit the model: {error}") from error
