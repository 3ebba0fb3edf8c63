"""Starts a sweep: a grid or, if the config has `search`, an Optuna search."""

import gc
import os
import shlex

from evenstep.config.compose import compose_dry
from evenstep.config.request import Request
from evenstep.config.settings import read_settings
from evenstep.config.sweep_syntax import first_job
from evenstep.distributed.ranks import under_torchrun
from evenstep.errors import UserError
from evenstep.sweeps.grid import run_grid


def start_sweep(request: Request) -> int:
    """Returns the exit status."""
    if under_torchrun():
        overrides = shlex.join([*request.overrides, f"launch.nproc={os.environ['WORLD_SIZE']}"])
        raise UserError(
            "under torchrun, every rank would run the whole sweep.\n"
            f"Leave torchrun out: evenstep train --multirun {overrides}"
        )
    gc.freeze()  # composing makes much garbage, and each collection would walk all of torch
    (sample,) = compose_dry(first_job(request))
    if sample.config.get("search"):
        from evenstep.sweeps.search import run_search  # Optuna is an extra

        return run_search(request, read_settings(sample))
    return run_grid(request)
