"""Starts one run: as a rank of the user's own torchrun, or else through our launcher."""

import os
from collections.abc import Callable

from evenstep.checks.job import check_job
from evenstep.config.job import Job
from evenstep.distributed.ranks import under_torchrun
from evenstep.errors import UserError
from evenstep.launch.launcher import run_job
from evenstep.launch.rank import run_rank, stop_when_orphaned
from evenstep.tracking.output import teeing


@teeing()  # so that a closed terminal or `| head` does not end the run
def start_run(compose_jobs: Callable[[], list[Job]]) -> int:
    """Returns the exit status. There is one job, or none if Hydra only printed, as for `--cfg`."""
    if under_torchrun():
        agent, world_size = os.getppid(), int(os.environ["WORLD_SIZE"])
        stop_when_orphaned(lambda: os.getppid() != agent)
        return run_rank(lambda: _checked(compose_jobs()[0], world_size)).exit_status
    return max((run_job(_checked(job)).exit_status for job in compose_jobs()), default=0)


def _checked(job: Job, world_size: int | None = None) -> Job:
    try:
        if check_job(job, world_size).search is not None and job.sweep is None:
            print("Note: This is one run. To search over search.space, add --multirun.")
    except UserError:
        job.remove_folder_if_empty()
        raise
    return job
