"""Tables for the terminal and for spreadsheets, in which users' text stays text."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from evenstep.errors import UserError
from evenstep.storage import write_text


def aligned(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Columns that are empty throughout are left out."""
    columns = []
    for heading, *values in zip(headings, *rows, strict=True):
        if values and all(value in ("", None) for value in values):
            continue
        cells = [printable(heading), *map(_cell, values)]
        is_text = any(isinstance(value, str) and value for value in values)
        width = max(map(len, cells))
        columns.append([cell.ljust(width) if is_text else cell.rjust(width) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def write_csv(path: Path, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(map(_defused, headings))
    writer.writerows(map(_defused, row) for row in rows)
    try:
        write_text(path, text.getvalue())
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}.") from error


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.4f}"
    return "" if value is None else printable(str(value))


def _defused(value: object) -> object:
    """A spreadsheet would run a cell that starts like a formula."""
    starts_a_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if starts_a_formula else value
