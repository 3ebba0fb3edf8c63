"""Starts a sweep: a grid or, if the config has `search`, an Optuna search."""

import gc
import os
import shlex

from evenstep.config.compose import compose_dry
from evenstep.config.request import Request, key_of
from evenstep.config.settings import MAX_JOBS, read_settings
from evenstep.config.sweep_syntax import count_jobs, first_job
from evenstep.distributed.ranks import under_torchrun
from evenstep.errors import UserError
from evenstep.sweeps.grid import run_grid
from evenstep.sweeps.plugins import plugin_of, run_through_plugins
from evenstep.tracking.output import teeing


@teeing()  # so that a closed terminal or `| head` does not end the sweep
def start_sweep(request: Request) -> int:
    """Returns the exit status."""
    if under_torchrun():
        overrides = shlex.join([*request.overrides, f"launch.nproc={os.environ['WORLD_SIZE']}"])
        raise UserError(
            "under torchrun, every rank would run the whole sweep.\n"
            f"Leave torchrun out: evenstep train --multirun {overrides}"
        )
    gc.freeze()  # composing makes much garbage, and each collection would walk all of torch
    sample = compose_dry(first_job(request))[0]
    plugin = plugin_of(sample, "launcher") or plugin_of(sample, "sweeper")
    if sample.config.get("search"):
        if plugin:
            raise UserError(f"search= picks and runs its trials itself. Leave the {plugin} out.")
        from evenstep.sweeps.search import run_search  # Optuna is an extra

        return run_search(request, read_settings(sample))
    given = set(map(key_of, request.overrides))
    params = (sample.hydra["sweeper"].get("params") or {}).items()
    from_file = [f"{key}={value}" for key, value in params if key_of(key) not in given]
    if not plugin_of(sample, "sweeper"):
        _check_size(request, from_file)
    return run_through_plugins(request, sample) if plugin else run_grid(request, from_file)


def _check_size(request: Request, from_file: list[str]) -> None:
    if (count := count_jobs(request.overrides + from_file)) > MAX_JOBS:
        keys = ", ".join([*request.varied, *map(key_of, from_file)])
        raise UserError(
            f"the sweep over {keys} has {count:,} jobs, and the limit is {MAX_JOBS:,}.\n"
            "Sweep over fewer values, or sample them with search=optuna."
        )
