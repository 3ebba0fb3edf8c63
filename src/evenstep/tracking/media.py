"""Logged images, texts and tables: a file for each step, in `media/NAME/`."""

import io
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from PIL import Image

from evenstep.errors import UserError
from evenstep.spreadsheets import csv_text
from evenstep.storage import replacing
from evenstep.tracking.picture import as_image

Kind = Literal["image", "text", "table"]
SUFFIXES: dict[Kind, str] = {"image": ".png", "text": ".txt", "table": ".csv"}


@dataclass(frozen=True)
class Media:
    """One logged image, text or table.

    Args:
        kind: `image`, `text` or `table`.
        name: The name that it was logged under.
        path: Its PNG, UTF-8 text or CSV file.
        clock: `step`, `records` and `epoch`, as in a row of metrics.
    """

    kind: Kind
    name: str
    path: Path
    clock: dict[str, Any]


def kind_of(value: object) -> Kind | None:
    if isinstance(value, Image.Image) or hasattr(value, "savefig"):
        return "image"
    if isinstance(value, list) and all(isinstance(row, Mapping) for row in value):
        return "table"
    return "text" if isinstance(value, str) else None


def write_media(folder: Path, step: int, kind: Kind, name: str, content: Any) -> Path:
    parts = name.split("/")
    if not all(re.fullmatch(r"[^.\0][^\0]{0,59}", part) for part in parts):
        raise UserError(
            f"{name!r} cannot name a logged {kind}, since it names a folder too.\nGive each part "
            "between slashes 1 to 60 characters, and no dot in front."
        )
    encoded = _encoded(kind, name, content)
    path = folder.joinpath(*parts, f"{step:08d}{SUFFIXES[kind]}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(encoded)
    return path


def find_media(folder: Path) -> Iterator[tuple[Kind, str, int, Path]]:
    """The kind, name, step and path of each file."""
    for kind, suffix in SUFFIXES.items():
        for path in sorted(folder.glob(f"*/**/*{suffix}")):
            if path.stem.isdecimal():
                yield kind, path.parent.relative_to(folder).as_posix(), int(path.stem), path


def _encoded(kind: Kind, name: str, content: Any) -> bytes:
    if kind == "image":
        file = io.BytesIO()
        if hasattr(content, "savefig"):
            content.savefig(file, format="png")
        else:
            as_image(content, name).save(file, "PNG")
        return file.getvalue()
    if kind == "table":
        if kind_of(content := list(content)) != "table":
            raise UserError(f"the table {name} must be a list with a dict for each row.")
        columns = list(dict.fromkeys(key for row in content for key in row))
        rows = ([_plain(row.get(key)) for key in columns] for row in content)
        content = csv_text(columns, rows)
    return str(content).encode(errors="backslashreplace")


def _plain(cell: Any) -> Any:
    return cell.tolist() if hasattr(cell, "tolist") else cell
