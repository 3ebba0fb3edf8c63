"""A sweep over the grid that Hydra makes of the overrides."""

import gc
import math
import shlex
import sys
from dataclasses import replace
from pathlib import Path

from hydra.core.override_parser.types import ChoiceSweep, RangeSweep

from evenstep.commands.config.composing import compose, compose_dry
from evenstep.commands.config.job import EXIT_STATUS, Job
from evenstep.commands.config.request import LAUNCHER_KEYS, Request, parse
from evenstep.commands.config.settings import check_job, read_settings
from evenstep.commands.report import report_on
from evenstep.commands.running.launcher import run_job
from evenstep.commands.sweeping.slots import Slots, record_failure
from evenstep.errors import UserError
from evenstep.tracking.run_folder import RunFolder


def sweep(request: Request) -> int:
    gc.freeze()  # composing makes much garbage, and each collection would walk all of torch
    (sample,) = compose_dry(replace(_with_first_choices(request), multirun=False))
    if sample.config.get("search"):
        from evenstep.commands.sweeping.search import search

        return search(request, read_settings(sample))

    ran_elsewhere = request.without(*LAUNCHER_KEYS) != request
    jobs = compose(request.without(*LAUNCHER_KEYS), _run_for_plugin)
    check_all(jobs)
    if ran_elsewhere or not jobs:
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
    return conclude(folder, request, [outcome.status for outcome in slots.outcomes], len(jobs))


def check_all(jobs: list[Job]) -> None:
    try:
        for job in jobs:
            try:
                check_job(job)
            except UserError as error:
                raise UserError(f"in the job {job.name}: {error}\nNo job was started.") from error
    finally:
        for job in jobs:
            job.remove_folder_if_empty()


def conclude(folder: Path, request: Request, statuses: list[str], expected: int) -> int:
    if any(folder.glob("*/run.json")):
        print()
        report_on(folder)
    stopped = "interrupted" in statuses or len(statuses) < expected
    if stopped or "failed" in statuses:
        again = shlex.quote(f"hydra.sweep.dir={RunFolder(folder)}")
        has_folder = request.without("hydra.sweep.dir") != request
        print(
            f"{statuses.count('finished')} of {expected} job(s) finished. To go on, run the same "
            + ("command again." if has_folder else f"command with {again}")
        )
    return EXIT_STATUS[
        "failed" if "failed" in statuses else "interrupted" if stopped else "finished"
    ]


def _with_first_choices(request: Request) -> Request:
    """One job of the sweep. An interval or a glob, which has no first choice yet, is left out."""
    overrides = []
    for text in request.without(*LAUNCHER_KEYS).overrides:
        override = parse(text)
        if not override.is_sweep_override():
            overrides.append(text)
        elif isinstance(override.value(), ChoiceSweep | RangeSweep):
            overrides.append(
                f"{text.partition('=')[0]}={next(iter(override.sweep_string_iterator()))}"
            )
    return replace(request, overrides=overrides)


def _through_plugin(request: Request, jobs: list[Job]) -> int:
    """Hydra's launcher plugins, such as submitit, run the jobs where they see fit."""
    if not jobs:  # a config file chose the plugin, which has run them already
        return 0
    try:
        compose(request, _run_for_plugin)
    except Exception as error:  # the plugin's own kinds, for a job that it lost
        print(f"Error: {error}", file=sys.stderr)
    summaries = [RunFolder(Path(job.folder)).read("summary") for job in jobs]
    statuses = [
        summary.get("status", "failed").replace("running", "failed") for summary in summaries
    ]
    return conclude(Path(str(jobs[0].sweep)), request, statuses, len(jobs))


def _run_for_plugin(job: Job) -> float:
    check_job(job)
    outcome = run_job(replace(job, live=False))
    record_failure(job, outcome)
    if outcome.status == "interrupted":
        raise SystemExit(outcome.exit_status)  # or Hydra would start the next job
    return math.nan if outcome.objective is None else outcome.objective
