"""What a new run takes over from its parent."""

import bisect
from pathlib import Path
from typing import Any

from evenstep.commands.config.saved import SavedRun
from evenstep.commands.config.trees import is_under
from evenstep.commands.experiment import Experiment
from evenstep.errors import UserError
from evenstep.training.checkpoints import Checkpoints, read_checkpoint


def inherit(experiment: Experiment) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
    """The parts of a checkpoint to start from, what `run.json` says of the parent, and notes."""
    wanted = experiment.settings.parent
    parent = SavedRun.open(str(wanted.run))
    if parent.folder.path.resolve() == Path(experiment.job.folder).resolve():
        raise UserError("parent.run is this run's own folder. Use another hydra.run.dir.")
    path = Checkpoints(parent.folder.path).named(wanted.checkpoint)
    theirs = read_checkpoint(path)
    about = {"run": wanted.run, "id": parent.about["id"], "checkpoint": path.name}
    about |= {"step": theirs["step"], "take": wanted.take}

    own = experiment.model.state_dict()
    fitting = {k: v for k, v in theirs["model"].items() if k in own and v.shape == own[k].shape}
    fresh = [name for name in own if name not in fitting]
    if not fitting or (fresh and wanted.take == "all"):
        fix = "To take what fits, set parent.take=weights." if fitting else "Use the same model."
        raise UserError(f"{path} has no weights that fit the model's {fresh[0]}.\n{fix}")
    if wanted.take == "weights":
        notes = [f"Starting from the weights of {path}."]
        notes += [f"{len(fresh)} tensor(s) do not fit and start afresh: {fresh[0]}, ..."] * bool(
            fresh
        )
        return {"model": own | fitting, "ema": None}, about, notes

    plan = experiment.plan
    starts = range(plan.total_steps + 1)
    step = bisect.bisect_left(
        starts, theirs["position"], key=lambda done: plan.ruler.positions(done + 1).start
    )
    if step >= plan.total_steps:
        raise UserError(
            f"{path} has had {theirs['records']:,} records, which leaves none of "
            f"schedule.length={experiment.settings.schedule.length}.\n"
            "Make it longer, or start at step 0 with parent.take=weights."
        )
    changed = parent.differences(experiment.job)

    def unchanged(*keys: str) -> bool:
        return not any(is_under(key, keys) for key in changed)

    state = {name: theirs[name] for name in ("model", "ema", "scaler")} | {"step": step}
    rate = experiment.settings.optimizer["lr"] * experiment.curve(step + 1)
    notes = [f"Forked from {path}, at step {step:,} of this plan. The LR starts at {rate:.4g}."]
    if unchanged("optimizer._target_", "param_groups", "task._target_"):
        state |= {"optimizer": theirs["optimizer"], "task": theirs["task"]}
    else:
        notes.append("The optimizer or its parameters differ, so its state starts afresh.")
    if unchanged("dataset", "sampler", "seed"):
        state["bookmark"] = theirs["bookmark"]
    return state, about, notes
