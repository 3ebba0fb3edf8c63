"""`evenstep replay`."""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from evenstep.commands.command import RUN, Command, switch
from evenstep.errors import UserError, require_at_least

if TYPE_CHECKING:
    from evenstep.config.job import Job
    from evenstep.config.saved import SavedRun

_MOST_RANKS_ON_FEW_CORES = 4


def replay(options: argparse.Namespace, arguments: list[str]) -> int:
    from evenstep.config.request import key_of, read_request
    from evenstep.config.saved import SavedRun
    from evenstep.distributed.ranks import Ranks
    from evenstep.launch.launcher import run_job
    from evenstep.launch.rank import do_job
    from evenstep.tools.recompute import device_for, with_saved_code
    from evenstep.tracking.provenance import ATTEMPTS

    require_at_least("--tolerance", options.tolerance or 0, 0)
    require_at_least("--step", 1 if options.step is None else options.step, 1)
    if (inspects := options.save or options.pdb) and options.step is None:
        raise UserError("--save and --pdb are of one step. Name it, with --step N.")
    saved, request = SavedRun.open(options.run), read_request(arguments)
    if ATTEMPTS not in saved.metadata:
        raise UserError(f"{saved.folder} failed before its first step, so nothing can be replayed.")
    step = options.step or sys.maxsize
    asked = {"run": str(saved.folder.path), "step": options.step, "tolerance": options.tolerance}
    asked |= {"save": options.save and str(Path(options.save).absolute()), "debug": options.pdb}
    with with_saved_code(saved, step, request.trusts) if options.saved_code else _advising():
        for job in saved.same_run(request):
            _note_packages(saved, job)
            device, launch = device_for(saved, job), job.config["launch"]
            is_typed = "launch.nproc" in map(key_of, request.overrides)
            count = launch["nproc"] if is_typed else _ranks_at_hand(saved, job, step)
            launch = launch | {"nproc": count, "device": device.type, "max_restarts": 0}
            job = replace(job, replay=asked, folder=os.devnull, hydra=job.hydra | {"callbacks": {}})
            if inspects or count == 1:
                return do_job(job, Ranks(device=device), print).exit_status
            return run_job(replace(job, config=job.config | {"launch": launch})).exit_status
    return 0


@contextmanager
def _advising() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if "there is no module" not in str(error):
            raise
        raise UserError(f"{error} For the run's own copy, add --saved-code.") from error


def _ranks_at_hand(saved: "SavedRun", job: "Job", step: int) -> int:
    """The run's own number, on which its bits repeat, if this machine can hold that many."""
    from evenstep.config.settings import read_settings
    from evenstep.loaders.feed import usable_cores
    from evenstep.tracking.provenance import lasting_attempts

    settings = read_settings(job)
    if settings.exact and settings.parallel.kind != "fsdp":
        return 1
    count = lasting_attempts(saved.metadata, step, step)[-1]["world_size"]
    if saved.folder.read("plan").get("device") == "cuda":
        return count if count <= settings.launch.gpus else 1
    return count if count <= max(usable_cores(), _MOST_RANKS_ON_FEW_CORES) else 1


def _note_packages(saved: "SavedRun", job: "Job") -> None:
    from evenstep.sources.advice import listed
    from evenstep.tracking.provenance import installed_packages, read_packages

    with job.in_workdir():
        then, now = read_packages(saved.folder, saved.metadata), installed_packages()
    changed = [f"{k} {v} is now {now.get(k, 'gone')}" for k, v in then.items() if now.get(k) != v]
    if changed:
        print(f"Note: Packages differ from the run's: {listed(changed, 12)}.")


COMMAND = Command(
    replay,
    "RUN [--step N] [overrides]",
    "Recompute a run, and exit 0 only if nothing has moved.",
    {
        "run": RUN,
        "--step": {"type": int, "metavar": "N", "help": "only up to it, with each record's loss"},
        "--saved-code": switch("use the run's own code, and not today's"),
        "--tolerance": {"type": float, "help": "relative (0 where bits repeat, and else 0.01)"},
        "--save": {"metavar": "FILE", "help": "write the state before the step, and its batch"},
        "--pdb": switch("stop in the debugger before the step"),
    },
)
