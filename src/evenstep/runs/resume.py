"""What a job finds in its folder, and whether it may resume from there."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from evenstep import migrate
from evenstep.checkpoints.files import Checkpoints, read_checkpoint
from evenstep.checkpoints.state import Checkpoint
from evenstep.checks.records import SAMPLED, carries_state_over_passes, data_of
from evenstep.clock import Plateau
from evenstep.config import identity
from evenstep.config.experiment import Experiment
from evenstep.config.factory import Factory
from evenstep.config.job import Job
from evenstep.config.lr_curve import make_curve
from evenstep.config.saved import SavedRun
from evenstep.config.trained_on import read_trained_on
from evenstep.errors import UserError
from evenstep.refusals import refuse
from evenstep.runs.branch import Branch
from evenstep.samplers import Sequential
from evenstep.sources.advice import listed
from evenstep.sources.contents import Contents, changes
from evenstep.sources.fingerprint import fingerprint
from evenstep.sources.kinds import length_of
from evenstep.storage import DamagedFile
from evenstep.tracking.metrics_file import last_step
from evenstep.tracking.run_folder import RunFolder, command
from evenstep.tracking.saved_code import changed_since

_MAX_DIFFERENCES_SHOWN = 8
OF_THE_SAMPLER = ("order", "starts of sampler.stages")


@dataclass
class ResumeState:
    """Empty for a new run."""

    metadata: dict[str, Any] = field(default_factory=dict)  # run.json
    finished: dict[str, Any] | None = None  # the summary, if there is nothing left to do
    checkpoint: Checkpoint | None = None  # on rank 0, until it is loaded
    path: Path | None = None  # of the checkpoint, on rank 0
    has_checkpoint: bool = False
    branch: Branch | None = None  # on rank 0, for a job that starts from another's steps
    bookmark: Any = None  # the checkpoint's place in an iterable
    last_step: int | None = None  # the checkpoint's step, if it came from `last.pt`
    notes: list[str] = field(default_factory=list)
    # What the run so far, or else its parent, hands on.
    accept: list[str] = field(default_factory=list)
    commits: dict[str, str] = field(default_factory=dict)
    table: dict[str, Any] | None = None  # the encoding of `dataset=table`
    trained_on: torch.Tensor | None = None  # as int64, which ranks can send each other


def take_over(resume: ResumeState, folder: RunFolder, job: Job) -> None:
    is_saved = "facts" in resume.metadata  # else the folder is new, or is to be overwritten
    if is_saved:
        saved = SavedRun.open(folder.path)
        resume.accept, resume.commits = saved.config.get("accept", []), saved.metadata["commits"]
        resume.table = saved.metadata["facts"].get("table")
    elif (parent := job.config.get("parent", {}).get("run")) is not None:
        metadata = SavedRun.open(parent, only_config=True).metadata
        resume.commits, resume.table = metadata["commits"], metadata["facts"].get("table")
    resume.trained_on = torch.from_numpy(read_trained_on(job, is_saved).view(np.int64))


def find_resume_state(folder: RunFolder, job: Job) -> ResumeState:
    """Changes nothing in the folder."""
    checkpoints = Checkpoints(folder.path)
    results = [
        each for each in (folder.metrics, checkpoints.last, checkpoints.best) if each.exists()
    ]
    if not (folder.holds_a_run() and (folder.has_metrics() or checkpoints.last.exists())):
        orphans = [] if folder.holds_a_run() else results
        for path in filter(None, [folder.foreign_file(), *orphans]):
            raise UserError(
                f"{path} is not from an evenstep run, and this one would replace or delete it.\n"
                "Use another hydra.run.dir."
            )
        return ResumeState()  # no run has logged or saved here, so there is nothing to lose
    saved, summary = SavedRun.open(folder.path), folder.read_summary()
    differences = saved.differences(job)
    changed = identity.without(differences, identity.FREE_AT_RESUME)
    refused = identity.refused_at_resume(changed, job.config)
    if summary and not summary.get("best") and summary.get("status") != "finished":
        refused = identity.without(refused, ("best",))  # nothing has been chosen by it yet
    if refused:
        raise UserError(
            f"{folder.path} holds another experiment:\n{listed_differences(refused)}\n"
            f"To branch off it: {command('fork', folder)} KEY=VALUE. "
            "To start afresh, use another hydra.run.dir."
        )
    notes = [f"{key} was {old}, and is now {new}." for key, (old, new) in changed.items()]
    if summary.get("status") == "finished":
        if not identity.touches(changed, identity.EXTENDS_A_RUN):
            if edited := changed_since(saved.metadata):
                notes.append(f"The code has changed since: {listed(edited, 8)}.")
            return ResumeState(saved.metadata, finished=summary, notes=notes)
        if not job.may_extend:
            raise UserError(
                f"{folder.path} holds a finished run that differs:\n{listed_differences(changed)}\n"
                f"To lengthen it: {command('resume', folder)} schedule.length=... "
                "To start afresh, use another hydra.run.dir."
            )
    if job.config.get("exact"):
        notes += [
            f"{key} has changed, so the bits may differ from an unbroken run's."
            for key in ("channels_last", "val_batch_size", "loader._target_", "parallel.kind")
            if key in differences
        ]
    if "compile" in differences:
        notes.append("compile has changed, and with it the rounding and dropout's draws.")
    newest = checkpoints.newest_intact(notes.append)
    if newest is None and _has_saved(folder, summary):
        raise UserError(
            f"{checkpoints.folder} is empty or gone, but the run had saved there. Starting again "
            "would erase its metrics.\nPut the checkpoints back, or use another hydra.run.dir."
        )
    state = None if newest is None else read_checkpoint(newest, verify=False)
    if not summary:
        notes.append("summary.json is missing or damaged, and is written anew.")
    if state is not None and state["tracker"]["last"].get("step", -1) > (
        last_step(folder.metrics) or 0
    ):
        notes.append(
            "metrics.jsonl has lost rows. Training does not need them, but curves have a gap."
        )
    return ResumeState(
        saved.metadata,
        checkpoint=state,
        path=newest,
        has_checkpoint=state is not None,
        bookmark=state and state["bookmark"],
        last_step=checkpoints.last_step,
        notes=notes,
    )


def check_checkpoint(
    experiment: Experiment, folder: RunFolder, resume: ResumeState, data: Contents
) -> list[str]:
    """Refuses a checkpoint that the run cannot resume from. Returns notes on a new length."""
    state = resume.checkpoint
    assert state is not None
    step, total = state["step"], experiment.plan.total_steps
    migrate.check_can_resume(resume.metadata, experiment.config, experiment.model)
    then, now = state["stream"] | state["data"], experiment.pipeline.fingerprint | data
    fix = f"Put it back, or branch off: {command('fork', folder)}"
    fix += f"\n{migrate.READ_DIFFERENTLY}" if migrate.is_migrated(resume.metadata) else ""
    cause = f"the data or the sampler has changed since {folder.path} was saved"
    _refuse_changes(changes(then, now), cause, fix)
    is_past_first_pass = isinstance(resume.bookmark, dict) and resume.bookmark.get("pass")
    if is_past_first_pass and carries_state_over_passes(experiment.splits.train):
        refuse(
            "records",
            "dataset.train gives other records in each pass, from state that no checkpoint holds, "
            "so this resume would be another run.\nFor a new run, draw from torch, numpy.random or "
            "random in __iter__, or give the dataset a set_epoch.",
        )
    if isinstance(experiment.lr_curve, Plateau):
        every = folder.read_config()["schedule"]["validate_every"]
        if every != experiment.config["schedule"]["validate_every"]:
            raise UserError(
                f"lr=plateau counts validations, so schedule.validate_every must stay {every}.\n"
                f"To change it, branch off: {command('fork', folder)} schedule.validate_every=..."
            )
    before = _saved_plan(folder).get("total_steps", total)
    if total == before:
        return []
    if total <= step:
        raise UserError(
            f"schedule.length={experiment.settings.schedule.length} is {total:,} steps, but the "
            f"run is at step {step:,} already.\nMake it longer."
        )
    if not _has_same_rates(experiment, folder.read_config()["schedule"]["length"], step):
        resume.metadata["lengthened"] = [*resume.metadata.get("lengthened", ()), step]
    was = state["tracker"]["last"].get("lr")
    return [
        f"The run is now {total:,} steps instead of {before:,}. The LR follows the curve of the "
        f"new length: {experiment.lr_at(step + 1):.4g} at step {step + 1:,}"
        + ("." if was is None else f", after {was:.4g}.")
    ]


def check_finished_data(factory: Factory, folder: RunFolder) -> None:
    """Its scores stand beside those of new runs, so they must be of the same data."""
    if not (last := Checkpoints(folder.path).last).exists():
        return
    state = read_checkpoint(last, verify=False)
    try:
        now = fingerprint(factory.splits.train, Sequential(1)) | data_of(factory)
    except UserError:  # data that is gone has no new scores either
        return
    then = {k: v for k, v in (state["stream"] | state["data"]).items() if k not in OF_THE_SAMPLER}
    fix = "Put it back or, to train on today's data, use another hydra.run.dir or hydra.sweep.dir."
    _refuse_changes(changes(then, now), f"the data has changed since {folder.path} finished", fix)


def _refuse_changes(changed: identity.Differences, cause: str, fix: str) -> None:
    message = f"{cause}:\n{listed_differences(changed)}\n{fix}"
    # What a dataset's own code makes of a record may also follow a library's version.
    if any(not key.endswith(SAMPLED) for key in changed):
        raise UserError(message)
    if changed:
        refuse("records", message)


def _has_same_rates(experiment: Experiment, length: str, step: int) -> bool:
    """Whether a run of that length had this plan's rates, up to the step."""
    settings, curve = experiment.settings, experiment.lr_curve
    if isinstance(curve, Plateau) and not experiment.plan.validation.fires_at(step):
        return False  # the earlier end may have validated, and so counted
    plan = experiment.factory.plan(length_of(experiment.splits.train), length)
    curves = [
        make_curve(experiment.config["lr"], each, settings.optimizer["lr"])
        for each in (plan, experiment.plan)
    ]
    return all(curves[0](each) == curves[1](each) for each in range(1, step + 1))


def _has_saved(folder: RunFolder, summary: dict[str, Any]) -> bool:
    if summary.get("has_checkpoint") or summary.get("status") in ("interrupted", "finished"):
        return True
    if "has_checkpoint" in summary:  # it may have trained on while its first save was under way
        return False
    # For a summary that is damaged, or older than that key: did it train past its first save?
    first_saves = _saved_plan(folder).get("checkpoint", {}).get("first_steps", [])
    return any(step < (last_step(folder.metrics) or 0) for step in first_saves)


def _saved_plan(folder: RunFolder) -> dict[str, Any]:
    try:
        return folder.read("plan")
    except DamagedFile:
        return {}


def listed_differences(differences: identity.Differences) -> str:
    shown = json.JSONEncoder(ensure_ascii=False).encode
    lines = [f"  {key}: {shown(a)} there, {shown(b)} now" for key, (a, b) in differences.items()]
    if (hidden := len(lines) - _MAX_DIFFERENCES_SHOWN) > 0:
        lines[_MAX_DIFFERENCES_SHOWN:] = [f"  and {hidden} more"]
    return "\n".join(lines)
