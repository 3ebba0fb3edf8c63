"""Sweeps through Hydra's launcher and sweeper plugins, such as submitit."""

import math
import signal
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from evenstep import signals
from evenstep.checks.job import check_job
from evenstep.config.compose import compose, run_with_hydra
from evenstep.config.job import EXIT_STATUS, Job, Outcome
from evenstep.config.request import Request, quoted
from evenstep.config.snapshot import frozen_code
from evenstep.config.sweep_syntax import first_job
from evenstep.errors import UserError
from evenstep.launch.callbacks import sweep_callbacks
from evenstep.launch.failures import report
from evenstep.launch.launcher import run_job
from evenstep.sweeps.jobs import check_all, finish_sweep
from evenstep.sweeps.slots import record_failure
from evenstep.tracking.run_folder import RunFolder

_MAX_REQUEUES = 100


def plugin_of(job: Job, kind: str) -> str | None:
    """The name of the `launcher` or `sweeper` plugin, or None for Hydra's basic one."""
    name = job.hydra[kind]["_target_"].rpartition(".")[2]
    return None if name in ("BasicLauncher", "BasicSweeper") else name


def run_through_plugins(request: Request, sample: Job) -> int:
    for key in ("nodes", "tasks_per_node"):
        if (count := sample.hydra["launcher"].get(key) or 1) > 1:
            raise UserError(
                f"hydra.launcher.{key}={count} would start each job {count} times over.\nLeave it "
                "at 1: a job takes all the GPUs of its node. For several nodes, use "
                "scripts/slurm.sh."
            )
    # A sweeper plugin picks its jobs as it goes, so only one can be checked beforehand.
    jobs = [] if plugin_of(sample, "sweeper") else compose(request)
    if not jobs:
        with tempfile.TemporaryDirectory() as scratch:
            (sample,) = compose(first_job(request).plus(f"hydra.run.dir={quoted(scratch)}"))
    check_all(jobs or [sample])
    folder = Path(jobs[0].sweep or "" if jobs else sample.hydra["sweep"]["dir"]).absolute()
    pinned = request.plus(f"hydra.sweep.dir={quoted(folder)}")  # in case it holds the time
    if sample.hydra["launcher"].get("max_num_timeout") == 0:  # submitit would never requeue
        if request.without("hydra.launcher.max_num_timeout") == request:
            pinned = pinned.plus(f"hydra.launcher.max_num_timeout={_MAX_REQUEUES}")
    status = 0
    folder.mkdir(parents=True, exist_ok=True)
    with sweep_callbacks(jobs[0] if jobs else sample):
        try:
            with frozen_code(sample, inside=folder):
                run_with_hydra(pinned, _run_for_plugin)
        except Exception as error:  # each plugin has its own exceptions for a lost job
            print(f"Error: {error}", file=sys.stderr)
            status = EXIT_STATUS["failed"]
        paths = [Path(job.folder) for job in jobs] or [p.parent for p in folder.glob("*/run.json")]
        statuses = [RunFolder(path).read_summary().get("status", "failed") for path in paths]
        statuses = [each.replace("running", "failed") for each in statuses]
        return finish_sweep(folder, request, statuses, len(statuses)) or status


def _run_for_plugin(job: Job) -> float:
    try:
        check_job(job)
        outcome = run_job(replace(job, live=False))
    except UserError as error:
        outcome = Outcome("failed", error=report(error))
    record_failure(job, outcome)
    if outcome.status == "interrupted":
        out_of_time = job.deadline is not None and time.time() >= job.deadline
        # submitit's own handler requeues the job. A SIGTERM alone may be `scancel`.
        is_submitit = "submitit" in job.hydra["launcher"]["_target_"]
        if is_submitit and (out_of_time or signal.SIGUSR2 in signals.received):
            signal.raise_signal(signal.SIGUSR2)
        raise SystemExit(outcome.exit_status)  # or Hydra would start the next job
    return math.nan if outcome.objective is None else outcome.objective
