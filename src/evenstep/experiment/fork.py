"""What a new run takes over from its parent."""

import bisect
from pathlib import Path
from typing import Any

from evenstep.config import identity
from evenstep.config.saved import SavedRun
from evenstep.errors import UserError
from evenstep.experiment.wiring import Experiment
from evenstep.training.checkpoints import Checkpoints, read_checkpoint


def inherit(experiment: Experiment) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
    """The parts of a checkpoint to start from, what `run.json` says of the parent, and notes."""
    wanted = experiment.settings.parent
    parent = SavedRun.open(str(wanted.run))
    if parent.folder.path.resolve() == Path(experiment.factory.job.folder).resolve():
        raise UserError("parent.run is this run's own folder. Use another hydra.run.dir.")
    path = Checkpoints(parent.folder.path).named(wanted.checkpoint)
    theirs = read_checkpoint(path)
    origin = {"run": wanted.run, "id": parent.metadata["id"], "checkpoint": path.name}
    origin |= {"step": theirs["step"], "take": wanted.take}

    own = experiment.model.state_dict()
    fitting = {k: v for k, v in theirs["model"].items() if k in own and v.shape == own[k].shape}
    fresh = [name for name in own if name not in fitting]
    if not fitting or (fresh and wanted.take == "all"):
        fix = "To take what fits, set parent.take=weights." if fitting else "Use the same model."
        raise UserError(f"{path} has no weights that fit the model's {fresh[0]}.\n{fix}")
    if wanted.take == "weights":
        notes = [f"Starting from the weights of {path}."]
        if fresh:
            notes.append(f"{len(fresh)} tensor(s) do not fit and start afresh: {fresh[0]}, ...")
        return {"model": own | fitting, "ema": None}, origin, notes

    plan = experiment.plan
    starts = range(plan.total_steps + 1)
    step = bisect.bisect_left(
        starts, theirs["position"], key=lambda done: plan.ruler.positions(done + 1).start
    )
    if step >= plan.total_steps:
        raise UserError(
            f"{path} has trained on {theirs['records']:,} records, which leaves none of "
            f"schedule.length={experiment.settings.schedule.length}.\n"
            "Make it longer, or start at step 0 with parent.take=weights."
        )
    changed = parent.differences(experiment.factory.job)
    state = {name: theirs[name] for name in ("model", "ema", "scaler")} | {"step": step}
    rate = experiment.lr_at(step + 1)
    notes = [f"Forked from {path}, at step {step:,} of this plan. The LR starts at {rate:.4g}."]
    if not identity.touches(changed, identity.DEFINES_THE_OPTIMIZER):
        state |= {"optimizer": theirs["optimizer"], "task": theirs["task"]}
    else:
        notes.append("The optimizer or its parameters differ, so its state starts afresh.")
    if not identity.touches(changed, identity.DEFINES_THE_STREAM):
        state["bookmark"] = theirs["bookmark"]
    return state, origin, notes
