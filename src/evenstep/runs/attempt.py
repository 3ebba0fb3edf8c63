"""One attempt on one rank: from a start or a resume until the run finishes, stops or fails."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from evenstep.checks.before_training import Findings, check_before_training
from evenstep.checks.plan_summary import summarize
from evenstep.checks.preflight import check_ranks_agree, preflight
from evenstep.checks.records import data_of
from evenstep.clock.durations import wall_time
from evenstep.config.experiment import Experiment, build_experiment, build_trainer
from evenstep.config.factory import Factory
from evenstep.config.hydra_runtime import configure_logging
from evenstep.config.job import Job, Outcome
from evenstep.distributed.ranks import Ranks
from evenstep.imports import import_optimizers
from evenstep.runs import outcome
from evenstep.runs.branch import Sharing
from evenstep.runs.fork import inherit
from evenstep.runs.mirrored import mirror_of, resume_with_mirror
from evenstep.runs.pruning import pruning_check
from evenstep.runs.resume import (
    ResumeState,
    check_checkpoint,
    check_finished_data,
    find_resume_state,
    take_over,
)
from evenstep.runs.run_files import start_tracking
from evenstep.runs.trained import score_test_split
from evenstep.sources.contents import Contents
from evenstep.tracking.console import Console
from evenstep.tracking.mirror import Mirror
from evenstep.tracking.output import RunLog, showing_logs, teeing
from evenstep.tracking.picture import draw_batch
from evenstep.tracking.run_folder import RunFolder
from evenstep.training.watchdog import Watchdog


def run_attempt(job: Job, ranks: Ranks, on_hang: Callable[[Exception], None]) -> Outcome:
    """`on_hang` is called from another thread, and must end the process."""
    with ExitStack() as cleanup:
        folder, log = RunFolder(Path(job.folder)), cleanup.enter_context(closing(RunLog()))
        console = Console(log if ranks.is_rank_zero else None, job.live, job.side_by_side)
        cleanup.enter_context(job.in_workdir())
        mirror = mirror_of(job, folder, console.info) if ranks.is_rank_zero else None
        resume = _lock_and_read(folder, job, ranks, mirror, cleanup)
        job = job.continuing(resume.accept, resume.commits, resume.table)
        cleanup.enter_context(job.in_workdir())
        trained_on = np.asarray(resume.trained_on).view(np.uint64)
        factory = cleanup.enter_context(closing(Factory(job, ranks, trained_on=trained_on)))
        if resume.finished is not None:
            with ranks.share_errors():
                if ranks.is_rank_zero:
                    check_finished_data(factory, folder)
            return outcome.already_finished(resume.finished, resume.notes, folder, job, ranks)
        cleanup.enter_context(teeing(log, f"[{job.name}] " if job.side_by_side else ""))
        if not configure_logging(job.hydra):
            cleanup.enter_context(showing_logs(log, job.hydra["verbose"]))
        import_optimizers()
        cleanup.enter_context(factory.torch_switches())
        watchdog = Watchdog(ranks, job.deadline, on_hang, factory.loaders)
        cleanup.enter_context(watchdog.watching())
        cleanup.enter_context(outcome.explained_errors(factory))

        experiment, data = _build_on_local_rank_zero_first(factory, resume)
        watchdog.limit_stalls(wall_time("launch.stall_limit", factory.settings.launch.stall_limit))
        sharing = Sharing(experiment) if job.family else None
        plan, inherited, findings = _plan_and_check(experiment, folder, resume, data, sharing)
        points = sharing.branch_points(resume.checkpoint, resume.branch) if sharing else None
        sums = findings.sums if factory.shards == 1 else None
        draws = ranks.is_rank_zero and not folder.picture.exists() and resume.branch is None
        augment, tests = experiment.pipeline.feed.augment, factory.settings.test_at_end
        trainer = build_trainer(
            experiment,
            console=console,
            watchdog=watchdog,
            contents=data,
            flops_per_record=findings.flops_per_record,
            last_step=resume.last_step,
            has_checkpoint=resume.has_checkpoint,
            mirror=mirror,
            on_first_batch=(lambda batch: draw_batch(batch, augment, folder.picture))
            if draws
            else None,
            test=partial(score_test_split, experiment, console, watchdog) if tests else None,
            should_prune=None if job.trial is None else _pruning(job, ranks),
            check_sums=sums.retry if sums is not None and sums.undecided else None,
            branch_points=points,
        )
        cleanup.callback(trainer.batches.close)
        cleanup.callback(trainer.saver.join)
        is_fork = ranks.broadcast(inherited is not None)
        if resume.has_checkpoint or is_fork:
            trainer.restore(resume.checkpoint or inherited, resume.path)
        resume.checkpoint = inherited = None  # which unmaps the file
        trainer.saver.check_writers_see_the_folder()
        trainer.check_state_is_loadable()
        check_ranks_agree(experiment)

        ranks.barrier()  # after it every rank can save, so a stop signal may wait for a save
        with trainer.stop.listening():
            with ranks.share_errors():
                if ranks.is_rank_zero:
                    with folder.writing():
                        log.open(folder.log)
                        start_tracking(experiment, trainer, folder, plan, resume)
                    watchdog.before_giving_up(partial(outcome.record_hang, trainer, folder))
            if not ranks.is_rank_zero:
                log.open(folder.log if folder.log.exists() else None)
            # `last.pt` must be where the run resumes from, and not a parent's or an older file.
            fell_back = resume.has_checkpoint and resume.last_step is None
            with outcome.recording_failure(trainer, folder):
                with outcome.explained_errors(factory), ranks.with_timeout():
                    if fell_back or is_fork:
                        trainer.save()
                    status = trainer.train()
                    trainer.wait_for_save()
            return outcome.record_outcome(trainer, folder, status)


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
    experiment: Experiment,
    folder: RunFolder,
    resume: ResumeState,
    data: Contents,
    sharing: Sharing | None,
) -> tuple[dict[str, Any], dict[str, Any] | None, Findings]:
    """On rank 0: the plan, and what a fork or a branch starts from if it has no checkpoint yet."""
    ranks, plan, inherited, findings = experiment.factory.ranks, {}, None, Findings()
    with ranks.share_errors():
        if ranks.is_rank_zero and resume.checkpoint is not None:
            resume.notes += check_checkpoint(experiment, folder, resume, data)
            # As it was first estimated, so that the rows are those of an unbroken run.
            findings = Findings(flops_per_record=resume.checkpoint["tracker"].get("flops"))
            plan = summarize(experiment, findings)
        elif ranks.is_rank_zero:
            findings = check_before_training(experiment)
            plan = summarize(experiment, findings)
            if experiment.settings.parent.run is not None:
                inherited, resume.metadata["parent"], notes = inherit(experiment, data)
                resume.notes += notes
            resume.metadata.pop("shared", None)  # of an attempt that never saved
            if found := sharing and sharing.find_branch(data, findings.flops_per_record):
                resume.branch, state = found
                inherited, resume.path = dict(state), resume.branch.path
    return plan, inherited, findings
