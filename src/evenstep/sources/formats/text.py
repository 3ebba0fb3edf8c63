"""Reads a text file in the encoding that a key states."""

import gzip
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from evenstep.errors import UserError

_DEFAULT = "utf-8-sig"  # with or without a byte order mark
LONGEST = 2**27  # characters of a line, or of any text that is held whole


def read_text(path: Path, encoding: str | None = None, key: str | None = None) -> str:
    """The whole of a file, which may be in a store. `key` is the config key of `encoding`."""
    with _explained(path, encoding, key):
        if isinstance(path, Path) and path.stat().st_size > LONGEST:  # before it fills the memory
            with path.open(encoding=encoding or _DEFAULT) as file:
                deque(lines_of(file, path), 0)
        text = path.read_bytes().decode(encoding or _DEFAULT)
    if "\0" in text:
        raise not_text(path, encoding, key)
    return text.removeprefix("\ufeff").rstrip("\x1a")


@contextmanager
def open_text(path: Path, encoding: str | None, newline: str | None) -> Iterator[IO[str]]:
    """For a dataset's file on a disk, which may be gzipped and of any size."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with _explained(path, encoding, "dataset.encoding"):
        with opener(path, "rt", encoding=encoding or _DEFAULT, newline=newline) as file:
            yield file  # type: ignore[misc]


def lines_of(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, LONGEST + 1), ""), 1):
        if len(line) > LONGEST:
            raise too_long(f"{path}, line {number}")
        yield line


def too_long(place: str) -> UserError:
    return UserError(
        f"{place} is longer than the limit of {LONGEST:,} characters.\nCut it into several. For "
        "dataset=tokens, a .txt file may have any size."
    )


def not_text(path: Path, encoding: str | None, key: str | None) -> UserError:
    examples = f"{key}=cp1252 (western Europe), cp1251 (Cyrillic) or utf-16"
    named = f", or name its encoding, as in {examples}" if key else ""
    return UserError(
        f"{path} is not {encoding or 'UTF-8'} text.\nSave it as UTF-8 (a workbook as CSV){named}."
    )


@contextmanager
def _explained(path: Path, encoding: str | None, key: str | None) -> Iterator[None]:
    try:
        "".encode(encoding or _DEFAULT)
    except LookupError as error:
        raise UserError(
            f"{key}={encoding} is no encoding.\n"
            "Give Python's name for it, such as utf-8, cp1251, gbk or shift_jis."
        ) from error
    try:
        yield
    except (OSError, EOFError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"{path} cannot be read: {cause}.") from error
    except MemoryError as error:
        raise UserError(f"{path} is too large for the memory.\nCut it into several.") from error
    except UnicodeError as error:
        raise not_text(path, encoding, key) from error
