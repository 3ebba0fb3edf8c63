"""Turns a text file's bytes into text, and says which encoding that took."""

import re
from pathlib import Path

from evenstep.errors import UserError

_NAMES = {"utf-8": "UTF-8", "utf-16le": "UTF-16", "utf-16be": "UTF-16", "cp1252": "Windows-1252"}


def read_text(path: Path) -> str:
    """The text of a file in UTF-8, UTF-16 or Windows-1252."""
    return text_and_notes(path, None, None)[0]


def text_and_notes(path: Path, encoding: str | None, key: str | None) -> tuple[str, list[str]]:
    """The text of a file, and a note for the plan if it is not UTF-8.

    Args:
        path: The file.
        encoding: Its encoding. None tries a byte order mark, UTF-8 and Windows-1252.
        key: The config key that sets `encoding`, if there is one.
    """
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{path} is a workbook or an archive. Save it as CSV.")
    if not content:
        return "", []
    text, name = _as_told(path, content, encoding, key) if encoding else _as_found(content)
    if name is None or "\0" in text:
        other = f", or name its encoding, as in {key}=shift_jis" if key else ""
        raise UserError(f"{path} is not text in a known encoding.\nSave it as UTF-8{other}.")
    notes = [] if re.match(r"utf[-_]?8", name.lower()) else [f"{path.name} is read as {name}."]
    if not encoding and name == "Windows-1252" and (word := re.search(r"\w*[^\0-\x7f]+\w*", text)):
        fix = f"set {key}, as in {key}=cp1251" if key else "save it as UTF-8"
        notes[0] += f" If {word[0][:30]!r} is garbled, {fix}."
    return text.removeprefix("\ufeff").rstrip("\x1a"), notes


def _as_found(content: bytes) -> tuple[str, str | None]:
    from bs4.dammit import UnicodeDammit  # only runs that read a table pay for the import

    # Tries a byte order mark, then these in turn. Whatever it finds after them is a guess.
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"])
    return decoded.unicode_markup or "", _NAMES.get(decoded.original_encoding or "")


def _as_told(path: Path, content: bytes, encoding: str, key: str | None) -> tuple[str, str]:
    try:
        return content.decode(encoding), encoding
    except (LookupError, UnicodeError) as error:
        raise UserError(
            f"{path} cannot be read with {key}={encoding}: {error}.\n"
            "Give Python's name for its encoding, such as utf-8, cp1251, gbk or shift_jis."
        ) from error
