"""Which checkpoint a fork starts from. It must be from before the steps that the fork skips."""

from pathlib import Path
from typing import NamedTuple

from evenstep.checkpoints.files import Checkpoints, read_checkpoint
from evenstep.checkpoints.state import Checkpoint
from evenstep.checkpoints.weight_files import read_weights
from evenstep.config import identity
from evenstep.config.experiment import Experiment
from evenstep.config.saved import SavedRun
from evenstep.errors import UserError


class ForkPoint(NamedTuple):
    run: SavedRun  # the parent, or a run that it was forked from
    path: Path | None  # None for step 0, with new weights
    take: str


def fork_point(experiment: Experiment, parent: SavedRun) -> ForkPoint:
    wanted = experiment.settings.parent
    first = _first_newly_skipped(experiment, parent) if wanted.take == "all" else None
    if first is None or wanted.checkpoint is not None:
        path = Checkpoints(parent.folder.path).named(wanted.checkpoint or "last")
        if read_weights(path) is not None:
            return ForkPoint(parent, path, "weights")
        if first is not None and not _is_before(experiment, read_checkpoint(path, False), first):
            raise UserError(
                f"{path} has trained on step {first:,} already, which skip_steps leaves out.\n"
                "For the last checkpoint before it, leave --checkpoint out, or set "
                "parent.checkpoint=null."
            )
        return ForkPoint(parent, path, wanted.take)
    return _last_before(experiment, parent, first)


def _last_before(experiment: Experiment, run: SavedRun, first: int) -> ForkPoint:
    for path, state in reversed(Checkpoints(run.folder.path).readable().items()):
        if _is_before(experiment, state, first):
            return ForkPoint(run, path, "all")
    origin = run.metadata.get("parent")
    if not origin or origin["checkpoint"] is None:
        return ForkPoint(run, None, "all")

    # It is a fork itself, so its first steps lie in another folder.
    older = SavedRun.open(origin["run"])
    for path, state in Checkpoints(older.folder.path).readable().items():
        if state["step"] == origin["step"] and older.metadata["id"] == origin["id"]:
            if origin["take"] == "weights" or _is_before(experiment, state, first):
                return ForkPoint(older, path, origin["take"])
    changed = identity.without(
        older.differences(experiment.factory.job),
        (*identity.FREE_AT_RESUME, "parent", "skip_steps"),
    )
    if changed or origin["take"] == "weights":
        raise UserError(
            f"{run.folder} has no checkpoint from before step {first:,}, nor has the run that it "
            f"was forked from one to repeat it with.\nFork that run, {origin['run']}, instead."
        )
    earliest = _first_newly_skipped(experiment, older)
    return _last_before(experiment, older, min(first, earliest or first))


def _first_newly_skipped(experiment: Experiment, parent: SavedRun) -> int | None:
    theirs, settings = parent.config.get("skip_steps", []), experiment.settings
    edges = [first for first, _ in settings.skip_steps] + [last + 1 for _, last in theirs]
    new = (step for step in edges if not any(first <= step <= last for first, last in theirs))
    return min(filter(settings.skips, new), default=None)


def _is_before(experiment: Experiment, state: Checkpoint, step: int) -> bool:
    """By position, since the parent may have had another batch size."""
    return state["position"] <= experiment.plan.ruler.positions(step).start
