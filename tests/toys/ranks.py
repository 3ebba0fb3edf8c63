"""Trains a set of toy jobs on 1, 2 or 3 ranks, with one torchrun for all jobs of a rank count."""

import functools
import json
from dataclasses import replace
from pathlib import Path

import pytest

from evenstep.config.compose import compose_dry
from evenstep.config.request import read_request
from evenstep.launch.launcher import run_job
from toys import nccl_rules
from toys.running import STANDALONE, TOY, Process


@functools.cache
def composed(name, overrides):
    watch = [] if "task=" in overrides else [f"task.seen={name}.seen"]
    return compose_dry(read_request([*TOY, *overrides.split(), *watch]))[0]


def job(name, overrides, nproc):
    """In the current folder. Composing takes longer than training, so it is done once."""
    here = Path.cwd()
    found = composed(name, overrides.format(workers=nproc - 1))
    return replace(found, folder=str(here / name), workdir=str(here))


def run_on_ranks(nproc, jobs, status=0):
    """`jobs` holds (job, TOY_TROUBLE) pairs. A refused job leaves its message in NAME.error."""
    Path("jobs.json").write_text(json.dumps(jobs, default=vars))
    command = (*STANDALONE, f"--nproc-per-node={nproc}", "-m", "toys.many", "jobs.json")
    output = Process(*command, **nccl_rules.VARIABLES).finish(status, seconds=600)
    if status == 0:
        nccl_rules.assert_same_collectives(nproc)
    return output


def train_all(tmp_path_factory, jobs, rank_counts=(1, 2, 3)):
    """`jobs` holds overrides by name. In the result, `[nproc] / name` is a job's folder."""
    folders = {nproc: tmp_path_factory.mktemp(f"ranks{nproc}") for nproc in rank_counts}
    with pytest.MonkeyPatch.context() as patch:
        for nproc, folder in folders.items():
            patch.chdir(folder)
            made = {name: job(name, overrides, nproc) for name, overrides in jobs.items()}
            if nproc > 1:
                run_on_ranks(nproc, {name: (each, "none") for name, each in made.items()})
                continue
            for name, each in made.items():
                if error := run_job(each).error:
                    Path(f"{name}.error").write_text(error)
    return folders


def own_on_ranks(nproc, runs, status=0):
    """`runs` holds overrides by folder. `name+` is the folder `name` again, to resume it."""
    jobs = {}
    for name, overrides in runs.items():
        (made,) = compose_dry(read_request(list(overrides)))
        jobs[name] = replace(made, folder=str(Path(name.rstrip("+")).absolute())), "none"
    return run_on_ranks(nproc, jobs, status)
