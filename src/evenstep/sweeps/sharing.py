"""The sweep's part in sharing steps: it starts a job once its branch point is there."""

import shutil
from contextlib import suppress
from pathlib import Path

from evenstep.checkpoints.files import Checkpoints
from evenstep.config.families import PLAN_KEYS, in_families
from evenstep.config.job import Job
from evenstep.errors import UserError
from evenstep.names import is_under
from evenstep.sweeps.slots import Slots
from evenstep.tracking import handover
from evenstep.tracking.handover import Handover
from evenstep.tracking.run_folder import RunFolder
from evenstep.training.branch_points import SHARED, SHARED_BEST

_MOST_JOBS = 1000  # all are composed before the first starts
_SECONDS_BETWEEN_LOOKS = 0.1


def may_share(varied: list[str], jobs: int) -> bool:
    if not any(is_under(key, PLAN_KEYS) for key in varied):
        return False
    if jobs > _MOST_JOBS:
        print(f"Note: No steps are shared in a sweep of over {_MOST_JOBS:,} jobs.")
    return jobs <= _MOST_JOBS


def start_sharing(jobs: list[Job], slots: Slots) -> list[RunFolder]:
    """Starts each in its turn. Returns the folders of those that have a family."""
    queue = in_families([job for job in jobs if slots.passes_checks(job)])
    related = [RunFolder(Path(job.folder)) for job in queue if job.family]
    while queue and not slots.stopped:
        ready = next((job for job in queue if not _waits(job, slots.jobs)), None)
        if ready is not None and slots.has_room_for(ready):
            queue.remove(ready)
            slots.start(ready)
        else:
            slots.wait_at_most(_SECONDS_BETWEEN_LOOKS)
    return related


def finish_sharing(folders: list[RunFolder]) -> None:
    """Once no job runs."""
    _print_savings(folders)
    if all(folder.read_summary().get("status") == "finished" for folder in folders):
        _remove_branch_points(folders)


def _waits(job: Job, running: list[Job]) -> bool:
    folders = [member["folder"] for member in job.family]
    earlier = folders[: folders.index(job.folder)] if folders else []
    handovers = [Handover.read(Path(other.folder)) for other in running if other.folder in earlier]
    return any(said is None or job.folder in said.waiting for said in handovers)


def _print_savings(folders: list[RunFolder]) -> None:
    total = shared = 0
    notes: list[str] = []
    for folder in folders:
        with suppress(UserError):  # the report lists it as unreadable
            shared += folder.read("run").get("shared", {}).get("step", 0)
            total += folder.read_summary().get("step", 0)
        notes += said.notes if (said := Handover.read(folder.path)) else []
    if 0 < shared < total:
        print(
            f"Sharing saved {shared:,} of {total:,} steps: the jobs trained {total - shared:,}, "
            f"which is {total / (total - shared):.2f} times fewer."
        )
    for note in dict.fromkeys(notes):
        print(f"Note: Not all steps could be shared: {note}.")


def _remove_branch_points(folders: list[RunFolder]) -> None:
    for folder in folders:
        checkpoints = Checkpoints(folder.path)
        for prefix in (SHARED, SHARED_BEST):
            for path in checkpoints.numbered(prefix).values():
                path.unlink()
        checkpoints.remove_unused_shards()
        shutil.rmtree(folder.path.parent / handover.FOLDER, ignore_errors=True)
