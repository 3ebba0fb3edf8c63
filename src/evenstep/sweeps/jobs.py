"""What grids and searches both do: check jobs before they start, and report at the end."""

import shlex
from contextlib import suppress
from pathlib import Path

from evenstep.checks.job import check_job
from evenstep.config.job import EXIT_STATUS, Job, importing_from
from evenstep.config.request import Request
from evenstep.config.saved import saved_values
from evenstep.errors import UserError
from evenstep.reports.report import write_report
from evenstep.sources.advice import listed
from evenstep.tracking.run_folder import RunFolder
from evenstep.tracking.saved_code import changed_since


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
        _note_older_code(folder, request.workdir or str(Path.cwd()))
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


def _note_older_code(folder: Path, workdir: str) -> None:
    older: list[list[str]] = []
    with importing_from(workdir):
        for run in (RunFolder(path.parent) for path in folder.glob("*/run.json")):
            with suppress(UserError):  # the report has listed it as unreadable
                if run.read_summary().get("status") == "finished":
                    older += filter(None, [changed_since(run.read("run"))])
    if older:
        files = listed(sorted({path for each in older for path in each}), 8)
        print(
            f"Note: {len(older)} finished job(s) have older code than there is now: {files}. To "
            "train them with today's, use another hydra.sweep.dir."
        )
