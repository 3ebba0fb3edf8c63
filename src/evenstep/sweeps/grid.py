"""A sweep over the grid that Hydra makes of the overrides."""

import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from evenstep.config.compose import compose_dry, for_each_job
from evenstep.config.job import Job, Outcome
from evenstep.config.request import Request, key_of
from evenstep.config.snapshot import from_snapshot
from evenstep.config.sweep_syntax import jobs_to_check
from evenstep.errors import UserError
from evenstep.launch.callbacks import sweep_callbacks
from evenstep.sweeps.jobs import check_all, finish_sweep
from evenstep.sweeps.sharing import finish_sharing, may_share, start_sharing
from evenstep.sweeps.slots import Slots
from evenstep.tracking.run_folder import RunFolder


class _Stopped(BaseException):
    """Ends Hydra's loop over the jobs, which catches any Exception."""


def run_grid(request: Request, from_file: list[str]) -> int:
    """`from_file` holds the sweeps of `hydra.sweeper.params`."""
    started, folder = time.time(), None
    seen: set[str] = set()
    composed: list[Job] = []  # where jobs may share steps, all must be known before one starts

    def start(job: Job) -> None:
        nonlocal folder
        if folder is None:
            folder = Path(str(job.sweep))
            print(f"{total} job(s) in {RunFolder(folder)}", flush=True)
            callbacks.enter_context(sweep_callbacks(job))
        job.remove_folder_if_empty()
        if job.folder in seen:
            slots.total -= 1
            return
        seen.add(job.folder)
        if job.deadline is not None:  # it counts from the start of the sweep
            job = replace(job, deadline=job.deadline - (time.time() - started))
        if shares:
            composed.append(job)
        else:
            slots.check_and_start(job)
        if slots.stopped:
            raise _Stopped

    with from_snapshot(request) as copied, ExitStack() as callbacks:
        samples, total = jobs_to_check(replace(request, overrides=from_file + request.overrides))
        bar = tqdm(samples, "Checking the choices", unit=" jobs", delay=1, leave=False)
        check_all(jobs := [compose_dry(each)[0] for each in bar])
        shares = may_share([*request.varied, *map(key_of, from_file)], total)
        with Slots(jobs, total) as slots:
            try:
                with suppress(_Stopped):  # in batches of 1, Hydra composes no job before its turn
                    for_each_job(copied.plus("hydra.sweeper.max_batch_size=1"), start)
            except UserError as error:
                if folder is None:
                    raise
                print(f"Error: a job cannot be composed: {error}", flush=True)
                slots.outcomes.append(Outcome("failed"))
            related = start_sharing(composed, slots)
            while slots.busy:
                slots.wait()
            finish_sharing(related)
        assert folder is not None
        return finish_sweep(folder, request, [each.status for each in slots.outcomes], slots.total)
