"""What a new run takes over from its parent."""

import bisect
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from evenstep.checkpoints.only_trained import completed
from evenstep.checkpoints.shard_files import Stored
from evenstep.checkpoints.start_model import PREFIX, has_start_model, without_start_model
from evenstep.checkpoints.weight_files import read_for_run
from evenstep.checks.leaks import check_unseen
from evenstep.clock import Plateau
from evenstep.config import identity
from evenstep.config.experiment import Experiment
from evenstep.config.saved import SavedRun
from evenstep.config.trees import flatten
from evenstep.errors import SharedError, UserError
from evenstep.runs.fork_point import fork_point
from evenstep.sources.contents import Contents, changes
from evenstep.sources.labels import classes_of
from evenstep.training.optimizer_specs import read_specs
from evenstep.training.optimizer_state import with_new_hyperparameters

_OPTIMIZER_STATE = ("optimizer", "optimizer_layout", "train_weights", "added_peaks", "optimizers")
_DEFINES_WHAT_IS_FROZEN = ("model", "task", "callbacks", "param_groups", "keep_in_eval")


def inherit(
    experiment: Experiment, data: Contents
) -> tuple[dict[str, Any] | None, dict[str, Any], list[str]]:
    """Any parts of a checkpoint to start from, what `run.json` says of the parent, and notes."""
    wanted = experiment.settings.parent
    parent = SavedRun.open(str(wanted.run))
    if parent.folder.path.resolve() == Path(experiment.factory.job.folder).resolve():
        raise UserError("parent.run is this run's own folder. Use another hydra.run.dir.")
    parent, path, take = fork_point(experiment, parent)
    origin = {
        "run": parent.url or str(parent.folder.path),
        "id": parent.metadata["id"],
        "take": take,
    }
    if path is None:
        note = (
            f"{parent.folder} has no checkpoint from before skip_steps, so this starts at step 0."
        )
        return None, origin | {"checkpoint": None, "step": 0}, [note]
    checkpoint = read_for_run(parent.folder.path, path, only_weights=take == "weights")
    theirs = completed(checkpoint, {"model": experiment.model})
    if (task := experiment.modes.roots.get("task")) is not None:
        with suppress(SharedError):  # another task's frozen weights are its own
            theirs = completed(theirs, {"task": task})
    # Only a fork that goes on with its parent keeps the parent's start model.
    if has_start_model(task) and not (take == "all" and theirs.get("has_start_model")):
        start = {PREFIX + name: value for name, value in theirs["model"].items()}
        theirs["task"] = without_start_model(theirs["task"] or {}) | start
    origin |= {"checkpoint": path.name, "step": theirs["step"]}

    state, notes = _weights_that_fit(experiment, theirs, path, take == "all")
    check_unseen(experiment.factory, parent, theirs, data)
    then, now = parent.folder.read("plan").get("classes"), classes_of(experiment.splits.train)
    if then and now and then != now and len(then) == len(now):
        old, new = next(pair for pair in zip(then, now, strict=True) if pair[0] != pair[1])
        notes.append(
            f"The classes differ from the parent's, and the outputs keep their weights: that of "
            f"{old} now stands for {new}."
        )
    if take == "weights":
        return state | {"ema": None}, origin, [f"Starting from the weights of {path}.", *notes]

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
    state |= {"ema": theirs["ema"], "scaler": theirs.get("scaler", {}), "step": step}
    state["shards"] = theirs["shards"]
    state["callbacks"] = {
        key: own
        for key, own in theirs["callbacks"].items()
        if not identity.touches(changed, (f"{key}._target_",))
    }
    if isinstance(curve := experiment.lr_curve, Plateau) and not identity.touches(
        changed, ("best",)
    ):
        curve.follow(theirs["plateau"], experiment.best.mode)
    rate = experiment.lr_at(step + 1)
    notes.insert(
        0, f"Forked from {path}, at step {step:,} of this plan. The LR starts at {rate:.4g}."
    )
    # The parent's optimizer is built below, so it must name no other code than this run's does.
    is_alike = _targets(parent.config["optimizer"]) == _targets(experiment.config["optimizer"])
    if not is_alike or identity.touches(changed, identity.DEFINES_THE_OPTIMIZER):
        notes.append("The optimizer or its parameters differ, so its state starts afresh.")
    else:
        state |= {name: theirs[name] for name in _OPTIMIZER_STATE if name in theirs}
        if identity.touches(changed, ("optimizer",)) and theirs["optimizer"] is not None:
            before, after = (
                experiment.factory.optimizer(spec, experiment.grouping.for_optimizer(spec.lr))
                for config in (parent.config, experiment.config)
                for spec in read_specs(config["optimizer"], {}).values()
            )
            state["optimizer"] = with_new_hyperparameters(theirs["optimizer"], before, after)
    if not identity.touches(changed, _DEFINES_WHAT_IS_FROZEN):
        state |= {name: theirs[name] for name in ("frozen", "in_eval")}
    stream = changes(theirs["stream"] | theirs["data"], experiment.pipeline.fingerprint | data)
    stream = {key: each for key, each in stream.items() if not key.startswith(("val", "extra_val"))}
    if stream:
        notes.append(
            f"The data or its order differs from the parent's (in its {next(iter(stream))}). So "
            "this is another order, and the pass under way may repeat records that the parent saw."
        )
    elif not identity.touches(changed, identity.DEFINES_THE_STREAM):
        state["bookmark"] = theirs["bookmark"]
    return state, origin, notes


def _weights_that_fit(
    experiment: Experiment, theirs: dict[str, Any], path: Path, takes_all: bool
) -> tuple[dict[str, Any], list[str]]:
    """Of the model and of a task that is a module. Only the model's must all fit."""
    state: dict[str, Any] = {
        "train_weights": None,
        "partial": [],
        "buffers": theirs["buffers"] if takes_all else {},
    }
    notes = []
    for prefix, module in experiment.modes.roots.items():
        name, own = prefix or "model", module.state_dict()
        saved, may_grow = theirs[name] or {}, state["buffers"].get(name, ())
        parts = dict(module.named_modules(remove_duplicate=False))
        fitting = {
            key: value
            for key, value in saved.items()
            if (key in own and _shape(value) == _shape(own[key]))
            or (key in may_grow and key.rpartition(".")[0] in parts)
        }
        fresh = [key for key in own if key not in fitting]
        if name == "model" and fresh and (takes_all or not fitting):
            fix = (
                "To take what fits, set parent.take=weights." if fitting else "Use the same model."
            )
            raise UserError(f"{path} has no weights that fit the model's {fresh[0]}.\n{fix}")
        if fresh:
            notes.append(f"{len(fresh)} tensor(s) of the {name} start afresh: {fresh[0]}, ...")
        state[name] = fitting
        state["partial"].append(name)  # each rank has the rest in its own model
    return state, notes


def _targets(node: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flatten(node).items() if key.endswith("_target_")}


def _shape(value: object) -> torch.Size | None:
    """A module's extra state need not be a tensor."""
    return value.shape if isinstance(value, torch.Tensor | Stored) else None
