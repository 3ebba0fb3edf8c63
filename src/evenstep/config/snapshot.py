"""Copies of the configs and of the user's code, so that later edits reach no job of a sweep."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from evenstep import user_code
from evenstep.config.groups import config_files
from evenstep.config.job import Job
from evenstep.config.request import Request
from evenstep.environment import environment


@contextmanager
def from_snapshot(request: Request) -> Iterator[Request]:
    with tempfile.TemporaryDirectory() as scratch:
        copies = [Path(scratch, str(number)) for number, _ in enumerate(request.folders)]
        for folder, copy in zip(request.folders, copies, strict=True):
            copy.mkdir()
            for path in filter(Path.is_file, config_files(folder, levels=6)):
                target = copy / path.relative_to(folder)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target)
        yield replace(request, folders=copies)


@contextmanager
def frozen_code(job: Job, inside: Path | None = None) -> Iterator[None]:
    """For the processes that start meanwhile. They must all see the folder `inside`."""
    with tempfile.TemporaryDirectory(prefix=".code-", dir=inside) as scratch:
        with job.in_workdir():
            user_code.copy_all(Path(scratch))
        with environment({user_code.COPY: scratch}):
            yield
