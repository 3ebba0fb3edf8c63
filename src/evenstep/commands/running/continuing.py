"""What a job finds in its folder, and whether it may go on from there."""

import json
from dataclasses import dataclass, field
from typing import Any

from evenstep.commands.config.job import Job
from evenstep.commands.config.saved import SavedRun
from evenstep.commands.config.trees import is_under
from evenstep.commands.experiment import Experiment
from evenstep.errors import UserError
from evenstep.tracking.run_folder import RunFolder, command
from evenstep.training.checkpoints import Checkpoints, read_checkpoint

# These say how the run is carried out, and not what it is.
_FREE = (
    *("launch", "loader", "logger", "checkpoint", "compile", "search", "val_batch_size"),
    *("find_unused_parameters", "dataset.download", "parent.run"),
    *("schedule.log_every", "schedule.checkpoint_every", "schedule.validate_every"),
)
# These leave the records as they are, so a run may change them as it goes on.
_ADJUSTABLE = ("schedule.length", "dataset.root", "micro_batch_size", "best.patience")
_MOST_DIFFERENCES_SHOWN = 8


@dataclass
class Earlier:
    about: dict[str, Any] = field(default_factory=dict)  # run.json
    finished: dict[str, Any] | None = None  # its summary, if there is nothing left to do
    state: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)


def look_at(folder: RunFolder, job: Job, checkpoints: Checkpoints) -> Earlier:
    """Changes nothing in the folder."""
    if not folder.holds_a_run():
        for path in (folder.config, folder.metrics, checkpoints.last, checkpoints.best):
            if path.exists():
                raise UserError(f"{path} is not of an evenstep run. Use another hydra.run.dir.")
        return Earlier()
    if not (folder.has_metrics() or checkpoints.last.exists()):
        return Earlier()  # it never got going, so there is nothing to lose
    saved, summary = SavedRun.open(folder.path), folder.read("summary")
    changed = {
        key: both for key, both in saved.differences(job).items() if not is_under(key, _FREE)
    }
    if refused := {key: both for key, both in changed.items() if not is_under(key, _ADJUSTABLE)}:
        raise UserError(
            f"{folder.path} holds another experiment:\n{_listed(refused)}\n"
            f"To branch off it: {command('fork', folder)} KEY=VALUE. "
            "To start afresh, use another hydra.run.dir."
        )
    if summary.get("status") == "finished":
        if not changed.keys() & {"schedule.length", "best.patience"}:
            return Earlier(saved.about, summary)
        if not job.may_extend:
            raise UserError(
                f"{folder.path} holds a finished run that differs:\n{_listed(changed)}\n"
                f"To lengthen it: {command('resume', folder)} schedule.length=... "
                "To start afresh, use another hydra.run.dir."
            )
    notes = [f"{key} was {old}, and is now {new}." for key, (old, new) in changed.items()]
    newest = checkpoints.newest_whole(notes.append)
    state = None if newest is None else read_checkpoint(newest, verify=False)
    return Earlier(saved.about, None, state, notes)


def check_state(experiment: Experiment, folder: RunFolder, state: dict[str, Any]) -> list[str]:
    """Refuses a checkpoint that the run cannot go on from, and says what a new length does."""
    now, step, total = experiment.fingerprint, state["step"], experiment.plan.total_steps
    if changed := {k: (old, now.get(k)) for k, old in state["stream"].items() if old != now.get(k)}:
        raise UserError(
            f"the data or the sampler has changed since {folder.path} was saved:\n"
            f"{_listed(changed)}\nPut it back, or branch off: {command('fork', folder)}"
        )
    before = folder.read("plan").get("total_steps", total)
    if total == before:
        return []
    if total <= step:
        raise UserError(
            f"schedule.length={experiment.settings.schedule.length} is {total:,} steps, but the "
            f"run is at step {step:,} already.\nMake it longer."
        )
    was = state["tracker"]["last"].get("lr")
    rate = experiment.settings.optimizer["lr"] * experiment.curve(step + 1)
    return [
        f"The run is now {total:,} steps instead of {before:,}. The LR follows the curve of the "
        f"new length: {rate:.4g} at step {step + 1:,}"
        + ("." if was is None else f", after {was:.4g}.")
    ]


def _listed(differences: dict[str, tuple[Any, Any]]) -> str:
    shown = json.JSONEncoder(ensure_ascii=False).encode
    lines = [f"  {key}: {shown(a)} there, {shown(b)} now" for key, (a, b) in differences.items()]
    hidden = len(lines) - _MOST_DIFFERENCES_SHOWN
    return "\n".join(lines[:_MOST_DIFFERENCES_SHOWN] + [f"  and {hidden} more"] * (hidden > 0))
