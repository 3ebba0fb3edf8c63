"""Atomic file writes, and JSON files that carry a format version."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from evenstep.errors import UserError


class DamagedFile(UserError):
    pass


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Writes to a temporary file, syncs it to disk, and then renames it to `path`."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)


@contextmanager
def writing_output(name: object) -> Iterator[None]:
    """Around the writing of a file that a command was asked for."""
    try:
        yield
    except OSError as error:
        raise UserError(f"{name} cannot be written: {error.strerror}.") from error


def link(source: Path, path: Path) -> None:
    """Replaces `path` with a second name of `source`, or with a copy where there are no links."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        os.link(source, partial)
    except OSError:
        with source.open("rb") as original, replacing(path) as file:
            shutil.copyfileobj(original, file)
        return
    partial.replace(path)
    partial.unlink(missing_ok=True)  # it stays if `path` was that file already
    sync_folder(path.parent)


def is_partial(path: str) -> bool:
    return re.fullmatch(r"\..+\.\d+\.partial", Path(path).name) is not None


def remove_partial_files(folder: Path, pattern: str = "") -> None:
    """What a killed process was writing. With the `pattern` "**/", also in the folders inside."""
    for path in folder.glob(f"{pattern}.*.partial"):
        if is_partial(path.name):
            with suppress(OSError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A hidden folder inside `folder`, for files that must all be whole before any is moved."""
    stage = folder / f".staging.{os.getpid()}.partial"
    stage.mkdir(parents=True, exist_ok=True)
    try:
        yield stage
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path, newest_format: int) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise DamagedFile(
            f"{path} cannot be read: {error}.\nRestore it from a copy. The weights in "
            "checkpoints/ load without it."
        ) from error
    require_format(path, content, newest_format)
    return content


def require_format(path: object, content: Any, newest: int) -> None:
    """Refuses content with no format version, or with one above `newest`."""
    version = content.get("format") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise DamagedFile(f"{path} was not written by evenstep: it names no format.")
    if version > newest:
        raise UserError(
            f"{path} is in format {version}, and this evenstep reads up to {newest}. Upgrade it."
        )
