"""What a job finds in its folder, and whether it may resume from there."""

import json
from dataclasses import dataclass, field
from typing import Any

from evenstep.config import identity
from evenstep.config.job import Job
from evenstep.config.saved import SavedRun
from evenstep.errors import UserError
from evenstep.experiment.wiring import Experiment
from evenstep.tracking.run_folder import RunFolder, command
from evenstep.training.checkpoints import Checkpoints, read_checkpoint

_MAX_DIFFERENCES_SHOWN = 8


@dataclass
class ResumeState:
    """Empty for a new run."""

    metadata: dict[str, Any] = field(default_factory=dict)  # run.json
    finished: dict[str, Any] | None = None  # the summary, if there is nothing left to do
    checkpoint: dict[str, Any] | None = None
    last_step: int | None = None  # the checkpoint's step, if it came from `last.pt`
    notes: list[str] = field(default_factory=list)


def find_resume_state(folder: RunFolder, job: Job) -> ResumeState:
    """Changes nothing in the folder."""
    checkpoints = Checkpoints(folder.path)
    if not folder.holds_a_run():
        for path in (folder.config, folder.metrics, checkpoints.last, checkpoints.best):
            if path.exists():
                raise UserError(f"{path} is not from an evenstep run. Use another hydra.run.dir.")
        return ResumeState()
    if not (folder.has_metrics() or checkpoints.last.exists()):
        return ResumeState()  # it never logged or saved, so there is nothing to lose
    saved, summary = SavedRun.open(folder.path), folder.read("summary")
    changed = identity.without(saved.differences(job), identity.FREE_AT_RESUME)
    if refused := identity.without(changed, identity.NOTED_AT_RESUME):
        raise UserError(
            f"{folder.path} holds another experiment:\n{_listed(refused)}\n"
            f"To branch off it: {command('fork', folder)} KEY=VALUE. "
            "To start afresh, use another hydra.run.dir."
        )
    if summary.get("status") == "finished":
        if not identity.touches(changed, identity.EXTENDS_A_RUN):
            return ResumeState(saved.metadata, finished=summary)
        if not job.may_extend:
            raise UserError(
                f"{folder.path} holds a finished run that differs:\n{_listed(changed)}\n"
                f"To lengthen it: {command('resume', folder)} schedule.length=... "
                "To start afresh, use another hydra.run.dir."
            )
    notes = [f"{key} was {old}, and is now {new}." for key, (old, new) in changed.items()]
    newest = checkpoints.newest_intact(notes.append)
    state = None if newest is None else read_checkpoint(newest, verify=False)
    return ResumeState(saved.metadata, None, state, checkpoints.last_step, notes)


def check_checkpoint(experiment: Experiment, folder: RunFolder, state: dict[str, Any]) -> list[str]:
    """Refuses a checkpoint that the run cannot resume from. Returns notes on a new length."""
    now, step, total = experiment.pipeline.fingerprint, state["step"], experiment.plan.total_steps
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
    return [
        f"The run is now {total:,} steps instead of {before:,}. The LR follows the curve of the "
        f"new length: {experiment.lr_at(step + 1):.4g} at step {step + 1:,}"
        + ("." if was is None else f", after {was:.4g}.")
    ]


def _listed(differences: identity.Differences) -> str:
    shown = json.JSONEncoder(ensure_ascii=False).encode
    lines = [f"  {key}: {shown(a)} there, {shown(b)} now" for key, (a, b) in differences.items()]
    if (hidden := len(lines) - _MAX_DIFFERENCES_SHOWN) > 0:
        lines[_MAX_DIFFERENCES_SHOWN:] = [f"  and {hidden} more"]
    return "\n".join(lines)
