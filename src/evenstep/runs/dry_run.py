"""For the commands that inspect an experiment from one process, and train nothing."""

import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

from evenstep.checks.job import check_job
from evenstep.config.compose import compose_dry
from evenstep.config.factory import Factory
from evenstep.config.request import read_request
from evenstep.config.saved import SavedRun
from evenstep.distributed.ranks import Ranks, pick_device


def dry_run(arguments: list[str]) -> Iterator[Factory]:
    """A factory for each job of the overrides. If a run's folder comes first, they go on top."""
    ranks_used = None
    if arguments and _is_run(arguments[0]):
        saved, request = SavedRun.open(arguments[0]), read_request(arguments[1:])
        jobs = saved.same_run(request)
        if request == request.without("launch.nproc"):
            ranks_used = saved.folder.read("plan").get("world_size")
    else:
        jobs = [replace(job, folder="") for job in compose_dry(read_request(arguments))]
    for job in jobs:
        launch = check_job(job, ranks_used).launch
        with job.in_workdir():
            ranks = Ranks(device=pick_device(launch.device if launch.gpus else "cpu"))
            with closing(Factory(job, ranks, ranks_used or launch.ranks)) as factory:
                yield factory


def _is_run(argument: str) -> bool:
    deletes_a_key = argument.startswith("~") and not argument.startswith("~/")
    if argument.startswith("-") or deletes_a_key:
        return False
    return "=" not in argument or os.path.isdir(argument)  # noqa: PTH112 (never raises)
