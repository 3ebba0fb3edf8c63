"""`evenstep train`, and `resume` and `fork`, which train from a saved config."""

import argparse
import os
import shlex
from collections.abc import Callable
from dataclasses import replace

from evenstep.commands.config.composing import compose
from evenstep.commands.config.job import Job
from evenstep.commands.config.request import Request, quoted, read_request
from evenstep.commands.config.saved import SavedRun
from evenstep.commands.config.settings import check_job
from evenstep.commands.running.launcher import run_job
from evenstep.commands.running.rank import run_rank, stop_when
from evenstep.errors import UserError
from evenstep.training.ranks import under_torchrun


def train(_options: argparse.Namespace, arguments: list[str]) -> int:
    return _start(read_request(arguments))


def resume(options: argparse.Namespace, arguments: list[str]) -> int:
    request = read_request(arguments)

    def jobs() -> list[Job]:
        found = SavedRun.open(options.run).same_run(request)
        return [replace(job, may_extend=True) for job in found]

    return _run_one(jobs)


def fork(options: argparse.Namespace, arguments: list[str]) -> int:
    parent, request = SavedRun.open(options.run), read_request(arguments)
    take = "weights" if options.weights_only else "all"
    named = [f"parent.run={quoted(parent.folder.path)}", f"parent.take={take}"]
    named.append(f"parent.checkpoint={quoted(options.checkpoint)}")
    return _start(parent.under(replace(request, overrides=named + request.overrides)))


def _start(request: Request) -> int:
    if request.multirun and under_torchrun():
        overrides = shlex.join([*request.overrides, f"launch.nproc={os.environ['WORLD_SIZE']}"])
        raise UserError(
            "under torchrun, every rank would run the whole sweep.\n"
            f"Leave torchrun out: evenstep train --multirun {overrides}"
        )
    if request.multirun and not request.printing:
        from evenstep.commands.sweeping.sweep import sweep

        return sweep(request)
    if os.environ.get("RANK", "0") != "0" and under_torchrun():
        request = request.plus("hydra.run.dir=.")  # or Hydra would make a folder for each rank
    return _run_one(lambda: compose(request))


def _run_one(jobs: Callable[[], list[Job]]) -> int:
    if under_torchrun():
        agent = os.getppid()
        stop_when(lambda: os.getppid() != agent)
        world_size = int(os.environ["WORLD_SIZE"])
        return run_rank(lambda: _checked(jobs()[0], world_size), lambda _: None).exit_status
    return max((run_job(_checked(job)).exit_status for job in jobs()), default=0)


def _checked(job: Job, world_size: int | None = None) -> Job:
    try:
        if check_job(job, world_size).search is not None and job.sweep is None:
            print("Note: This is one run. To search over search.space, add --multirun.")
    except UserError:
        job.remove_folder_if_empty()
        raise
    return job
