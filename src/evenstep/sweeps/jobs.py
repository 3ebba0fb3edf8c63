"""What grids and searches both do: check jobs before they start, and report at the end."""

import shlex
from pathlib import Path

from evenstep.checks.job import check_job
from evenstep.config.job import EXIT_STATUS, Job
from evenstep.config.request import Request
from evenstep.config.saved import saved_values
from evenstep.errors import UserError
from evenstep.reports.report import write_report
from evenstep.tracking.run_folder import RunFolder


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


def finish_sweep(folder: Path, request: Request, statuses: list[str], expected: int) -> int:
    if any(folder.glob("*/run.json")):
        print()
        try:
            write_report(folder, saved_values)
        except UserError as error:  # the runs have everything
            print(f"Warning: there is no report: {error}")
    stopped = "interrupted" in statuses or len(statuses) < expected
    if stopped or "failed" in statuses:
        again = shlex.quote(f"hydra.sweep.dir={RunFolder(folder)}")
        has_folder = request.without("hydra.sweep.dir") != request
        print(
            f"{statuses.count('finished')} of {expected} job(s) finished. To resume, run the same "
            + ("command again." if has_folder else f"command with {again}")
        )
    return EXIT_STATUS[
        "failed" if "failed" in statuses else "interrupted" if stopped else "finished"
    ]
