"""For the commands that look at an experiment from one process, and train nothing."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from evenstep.commands.config.composing import compose_dry
from evenstep.commands.config.request import read_request
from evenstep.commands.config.saved import SavedRun
from evenstep.commands.config.settings import check_job
from evenstep.commands.experiment import Experiment
from evenstep.training.ranks import Ranks, pick_device


def experiments(arguments: list[str]) -> Iterator[Experiment]:
    """Those of the overrides or, if a run's folder comes first, that run's with the overrides."""
    ranks_used = None
    if (
        arguments
        and arguments[0][:1] != "-"
        and ("=" not in arguments[0] or Path(arguments[0]).is_dir())
    ):
        saved, request = SavedRun.open(arguments[0]), read_request(arguments[1:])
        jobs = saved.same_run(request)
        if request == request.without("launch.nproc"):
            ranks_used = saved.folder.read("plan").get("world_size")
    else:
        jobs = [replace(job, folder="") for job in compose_dry(read_request(arguments))]
    for job in jobs:
        launch = check_job(job, ranks_used).launch
        ranks = Ranks(device=pick_device(launch.device if launch.gpus else "cpu"))
        experiment = Experiment(job, ranks, ranks_used or launch.ranks)
        with job.surroundings(), closing(experiment):
            yield experiment
