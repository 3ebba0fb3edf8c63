"""What a run's weights have been trained on, so that no later run or command validates on it."""

import zipfile
from pathlib import Path

import numpy as np

from evenstep.config.job import Job
from evenstep.config.saved import SavedRun
from evenstep.rng import Keys
from evenstep.sources.holdout import NO_MARKS
from evenstep.storage import DamagedFile, replacing, require_format
from evenstep.tracking.run_folder import RunFolder

FORMAT = 1


def read_trained_on(job: Job, is_saved: bool) -> Keys:
    """Of the run in the job's folder if it `is_saved` there, and else of its parent."""
    folder = RunFolder(Path(job.folder))
    if not (is_saved and folder.holds_a_run()):
        if (parent := job.config.get("parent", {}).get("run")) is None:
            return NO_MARKS
        folder = SavedRun.open(parent).folder
    if not folder.trained_on.exists():
        return NO_MARKS
    try:
        with np.load(folder.trained_on) as stored:
            require_format(folder.trained_on, {"format": int(stored["format"])}, FORMAT)
            return stored["marks"]
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise DamagedFile(
            f"{folder.trained_on} cannot be read: {error}.\nRestore it from a copy, or delete it."
        ) from error


def write_trained_on(folder: RunFolder, marks: Keys) -> None:
    if not len(marks):
        folder.trained_on.unlink(missing_ok=True)
        return
    with replacing(folder.trained_on) as file:
        np.savez(file, format=FORMAT, marks=marks)
