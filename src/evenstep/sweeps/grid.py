"""A sweep over the grid that Hydra makes of the overrides."""

from pathlib import Path

from evenstep.config.compose import compose
from evenstep.config.request import Request
from evenstep.launch.callbacks import sweep_callbacks
from evenstep.sweeps.jobs import check_all, finish_sweep
from evenstep.sweeps.slots import Slots
from evenstep.tracking.run_folder import RunFolder


def run_grid(request: Request) -> int:
    jobs = compose(request)
    check_all(jobs)
    folder = Path(str(jobs[0].sweep))
    print(f"{len(jobs)} job(s) in {RunFolder(folder)}", flush=True)
    with sweep_callbacks(jobs[0]):
        with Slots(jobs) as slots:
            for job in jobs:
                while not slots.has_room_for(job):
                    slots.wait()
                slots.start(job)
            while slots.busy:
                slots.wait()
        return finish_sweep(folder, request, [each.status for each in slots.outcomes], len(jobs))
