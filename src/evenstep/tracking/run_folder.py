"""A run's folder: its files' names, its lock and its summary. `docs/runs.md` has the formats."""

import errno
import fcntl
import json
import os
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import yaml

from evenstep.errors import StorageError, UserError
from evenstep.secret_values import scrubbed
from evenstep.storage import DamagedFile, read_json, remove_partial_files, write_json, write_text
from evenstep.tracking.own_files import FOLDERS, is_replaced, own_files

FORMAT = 1  # of plan.json and summary.json
_FORMATS = {"run": 2, "plan": FORMAT, "summary": FORMAT}

Status = Literal["running", "finished", "interrupted", "failed", "pruned"]

# Ranks whose launcher was killed need a moment to save and exit.
_SECONDS_TO_WAIT_FOR_LOCK = 2.0
_SafeLoader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._seen_from = path, Path.cwd()
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.log = path / "train.log"
        self.picture = path / "batch.png"
        self.trained_on = path / "trained_on.npz"
        self.losses = path / "losses.bin"
        self.code = path / "code"
        self.media = path / "media"
        self._lock_file = path / ".lock"
        self._lock: int | None = None  # its descriptor, while this process holds it

    def __str__(self) -> str:
        """The path as it is shortest to type."""
        here = self._seen_from
        return str(self.path.relative_to(here) if here in self.path.parents else self.path)

    def has_metrics(self) -> bool:
        return self.metrics.exists() and self.metrics.stat().st_size > 0

    def holds_a_run(self) -> bool:
        return self.config.exists() and (self.path / "run.json").exists()

    def foreign_file(self) -> Path | None:
        """One that a new run would replace or delete, and that no run has written."""
        for name in ("summary", "run"):
            with suppress(DamagedFile):
                if self.read(name).keys() & {"status", "overrides"}:
                    return None
        return next((self.path / n for n in own_files(self.path) if is_replaced(n)), None)

    def remove_partial_files(self) -> None:
        remove_partial_files(self.path)
        for name in FOLDERS:
            remove_partial_files(self.path / name, "**/")

    def read(self, name: Literal["run", "plan", "summary"]) -> dict[str, Any]:
        """An empty dict if the run has not got as far as writing the file."""
        path = self.path / f"{name}.json"
        return read_json(path, _FORMATS[name]) if path.exists() else {}

    def read_summary(self) -> dict[str, Any]:
        """Empty if it is damaged too, since a resume needs nothing from it and writes it anew."""
        try:
            return self.read("summary")
        except DamagedFile:
            return {}

    def write_last_summary(self, summary: dict[str, Any]) -> None:
        """Gets the status into the file even on a full disk, or in a folder that was moved."""
        if (path := self._location()) is None:
            return
        try:
            RunFolder(path).write("summary", summary)
        except OSError:
            short = {"format": FORMAT, **{key: summary[key] for key in ("status", "step")}}
            with (path / "summary.json").open("r+b") as file:  # in place, which needs no room
                file.write(json.dumps(short).encode())
                file.truncate()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Around writes to the folder: refuses one that is no longer ours, and explains errors."""
        if (path := self._location()) is None:
            raise StorageError(
                f"{self.path} was deleted while the run was using it, so the run has stopped.\n"
                "To start again, give it a hydra.run.dir of its own."
            )
        if path != self.path:
            raise StorageError(
                f"{self.path} was moved while the run was using it.\n"
                f"To continue: {command('resume', RunFolder(path))}"
            )
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"{self.path} cannot be written to: {error.strerror or error}.\n"
                "The checkpoints are intact. Make room on the disk, and run the command again."
            ) from error

    def _location(self) -> Path | None:
        """Where the folder that this process has locked is now."""
        if self._lock is None:
            return self.path
        with suppress(OSError):
            if os.path.samestat(self._lock_file.stat(), self._lock_stat):
                return self.path
        with suppress(OSError):
            moved = Path(f"/proc/self/fd/{self._lock}").readlink()
            if os.path.samestat(moved.stat(), self._lock_stat):
                return moved.parent
        return None

    def write(self, name: Literal["run", "plan", "summary"], content: dict[str, Any]) -> None:
        texts: dict[str, Any] = {
            key: scrubbed(content[key]) for key in ("error", "text") if content.get(key)
        }
        texts |= {"notes": list(map(scrubbed, content["notes"]))} if "notes" in content else {}
        write_json(self.path / f"{name}.json", {"format": _FORMATS[name], **content, **texts})

    def read_config(self) -> dict[str, Any]:
        try:
            config = yaml.load(self.config.read_bytes(), _SafeLoader)
        except (OSError, yaml.YAMLError) as error:
            raise UserError(f"{self.config} cannot be read: {error}") from error
        if not isinstance(config, dict):
            raise UserError(f"{self.config} does not hold a config.")
        return config

    def write_config(self, config: dict[str, Any]) -> None:
        write_text(self.config, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))

    def mark_failed(self, error: str) -> None:
        """For the launcher, when rank 0 was killed or did not know the cause."""
        summary = self.read_summary()
        if summary.get("status") in ("running", "failed") and not self.is_in_use():
            with suppress(OSError):
                self.write_last_summary(summary | {"status": "failed", "error": error})

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system releases this lock when its process ends, however it ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file = self._lock_file.open("a+")
        except OSError as error:
            raise UserError(f"hydra.run.dir cannot be written to: {error}") from error
        with file:
            give_up = time.monotonic() + _SECONDS_TO_WAIT_FOR_LOCK
            while not _lock(file.fileno()):
                if time.monotonic() > give_up:
                    file.seek(0)
                    raise UserError(
                        f"{self.path} is in use by a live run ({file.read().strip()}).\n"
                        "Stop that run, or give this one its own hydra.run.dir."
                    )
                time.sleep(0.1)
            file.truncate(0)
            with suppress(OSError):  # it is only for a message
                os.write(file.fileno(), f"process {os.getpid()} on {os.uname().nodename}".encode())
            self._lock, self._lock_stat = file.fileno(), os.fstat(file.fileno())
            try:
                yield
            finally:
                if self._location() == self.path:
                    self._remove_if_unused()
                self._lock = None

    def is_in_use(self) -> bool:
        """Ask from another process than the run's: closing the file would release its lock."""
        try:
            with self._lock_file.open("r+") as file:
                os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:
            return error.errno in (errno.EACCES, errno.EAGAIN)
        return False

    def _remove_if_unused(self) -> None:
        with suppress(OSError):
            if [path.name for path in self.path.iterdir()] == [".lock"]:
                self._lock_file.unlink()
                self.path.rmdir()


def command(name: str, folder: RunFolder) -> str:
    """A command on the run, for the user to paste."""
    path = str(folder)
    return shlex.join(["evenstep", name, f"./{path}" if path.startswith("-") else path])


def _lock(descriptor: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Any other error is a file system without locks, which is no reason not to train.
        return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True
