"""What rank 0 writes and prints when an attempt starts, and adds when it ends."""

import json
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from evenstep.checks.job import build_loggers
from evenstep.config.experiment import Experiment
from evenstep.config.trained_on import write_trained_on
from evenstep.config.trust import note_as_own
from evenstep.runs.resume import ResumeState
from evenstep.sources.advice import listed
from evenstep.sources.digest import digest
from evenstep.sources.holdout import NO_MARKS
from evenstep.tracking import RunInfo
from evenstep.tracking.provenance import ATTEMPTS, describe_attempt, write_packages
from evenstep.tracking.run_folder import RunFolder
from evenstep.tracking.saved_code import add_code, save_code
from evenstep.training.trainer import Trainer
from evenstep.user_code import imported


def start_tracking(
    experiment: Experiment,
    trainer: Trainer,
    folder: RunFolder,
    plan: dict[str, Any],
    resume: ResumeState,
) -> None:
    job, info, resumed = experiment.factory.job, trainer.tracker.console.info, resume.has_checkpoint
    metadata = {"id": uuid.uuid4().hex[:12], "parent": None, ATTEMPTS: [], **resume.metadata}
    if trainer.saver.mirror is not None:
        trainer.saver.mirror.claim(metadata["id"], experiment.config, job.links)
    checkpoints = trainer.saver.checkpoints
    if folder.read_summary().get("status") == "finished" and resume.last_step is not None:
        checkpoints.preserve_last(f"finished-step-{resume.last_step}.pt")
    checkpoints.remove_unused_shards()
    summary = trainer.tracker.summary("running", trainer.step, trainer.best.summary())
    if not folder.holds_a_run():  # first, since it marks the folder as a run's
        folder.write("summary", summary)

    attempts, ranks = metadata[ATTEMPTS], trainer.ranks
    if (branch := resume.branch) is not None:
        source = branch.source.path.name
        metadata["shared"] = {"run": source, "step": branch.step}
        resume.notes.append(f"Its first {branch.step:,} steps are those of {source}.")
    # A branch has made sure that its first steps had this attempt's code and devices.
    first_step = branch.source.read("run")[ATTEMPTS][0]["step"] if branch else trainer.step
    attempts.append(describe_attempt(first_step, ranks.world_size, ranks.device))
    write_packages(folder, len(attempts))
    if changed := save_code(folder, attempts):
        resume.notes.append(f"The code has changed since the last attempt: {listed(changed, 8)}.")
    folder.write("summary", summary)
    factory, carved = experiment.factory, experiment.splits.carved
    assert factory.trained_on is not None
    write_trained_on(folder, np.union1d(factory.trained_on, carved.marks if carved else NO_MARKS))
    # JSON would turn a dict's numbers into text, so such a fact is found in the data each time.
    facts = {k: v for k, v in factory.facts.items() if json.loads(json.dumps(v)) == v}
    data = digest(
        {k: v for k, v in trainer.fingerprints["data"].items() if k.startswith("training ")}
    )
    folder.write_config(experiment.config)  # first, since run.json says which format both are in
    folder.write("run", metadata | job.metadata() | {"facts": facts, "data": data[:8]})
    note_as_own(folder)
    folder.write("plan", plan)

    info("\n".join([plan["text"], *(f"Note: {note}" for note in resume.notes)]))
    info(f"Resuming {folder} at step {trainer.step}" if resumed else f"Writing to {folder}")
    group, has_epochs = job.sweep and Path(job.sweep).name, plan["records_per_epoch"] is not None
    run_info = RunInfo(
        folder, metadata["id"], job.name, group, experiment.config, trainer.step, has_epochs, info
    )
    loggers = build_loggers(experiment.settings)
    if branch is None:
        trainer.tracker.start(run_info, loggers, trainer.loss_names, resumed)
        return
    branch.copy_history(folder)
    trainer.tracker.start(run_info, {}, trainer.loss_names, resumed=True)
    trainer.tracker.add_loggers_from_the_start(run_info, loggers)
    branch.copy_checkpoints(checkpoints)


def save_late_imports(folder: RunFolder) -> None:
    """The files that were imported only during training, as by a hook."""
    metadata = folder.read("run")
    if metadata and add_code(folder, metadata[ATTEMPTS][-1], imported()):
        folder.write("run", metadata)
        note_as_own(folder)
