"""A sweep over the grid that Hydra makes of the overrides."""

import math
import sys
from dataclasses import replace
from pathlib import Path

from evenstep.config.check import check_job
from evenstep.config.compose import compose
from evenstep.config.job import Job
from evenstep.config.request import LAUNCHER_KEYS, Request
from evenstep.launch.launcher import run_job
from evenstep.sweeps.jobs import check_all, finish_sweep
from evenstep.sweeps.slots import Slots, record_failure
from evenstep.tracking.run_folder import RunFolder


def run_grid(request: Request) -> int:
    uses_plugin = request.without(*LAUNCHER_KEYS) != request
    jobs = compose(request.without(*LAUNCHER_KEYS), _run_for_plugin)
    check_all(jobs)
    if uses_plugin or not jobs:
        return _through_plugin(request, jobs)
    folder = Path(str(jobs[0].sweep))
    print(f"{len(jobs)} job(s) in {RunFolder(folder)}", flush=True)
    with Slots(jobs) as slots:
        for job in jobs:
            while not slots.has_room_for(job):
                slots.wait()
            slots.start(job)
        while slots.busy:
            slots.wait()
    return finish_sweep(folder, request, [outcome.status for outcome in slots.outcomes], len(jobs))


def _through_plugin(request: Request, jobs: list[Job]) -> int:
    """Hydra's launcher plugins, such as submitit, decide where the jobs run."""
    if not jobs:  # a config file chose the plugin, which has run them already
        return 0
    try:
        compose(request, _run_for_plugin)
    except Exception as error:  # each plugin has its own exceptions for a lost job
        print(f"Error: {error}", file=sys.stderr)
    summaries = [RunFolder(Path(job.folder)).read("summary") for job in jobs]
    statuses = [
        summary.get("status", "failed").replace("running", "failed") for summary in summaries
    ]
    return finish_sweep(Path(str(jobs[0].sweep)), request, statuses, len(jobs))


def _run_for_plugin(job: Job) -> float:
    check_job(job)
    outcome = run_job(replace(job, live=False))
    record_failure(job, outcome)
    if outcome.status == "interrupted":
        raise SystemExit(outcome.exit_status)  # or Hydra would start the next job
    return math.nan if outcome.objective is None else outcome.objective
