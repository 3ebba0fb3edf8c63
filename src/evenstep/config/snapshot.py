"""A copy of the config folders, so that later edits reach no job of a sweep."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from evenstep.config.groups import config_files
from evenstep.config.request import Request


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
