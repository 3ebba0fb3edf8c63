"""Tables for the terminal and for spreadsheets, in which users' text stays text."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from evenstep.spreadsheets import csv_text
from evenstep.storage import write_text, writing_output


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
    with writing_output(path):
        write_text(path, csv_text(headings, rows))


def _cell(value: object) -> str:
    if isinstance(value, float):
        if math.isnan(value):
            return "NaN"
        if value and not 1e-4 <= abs(value) < 1e9:
            return f"{value:.3g}"
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.4f}"
    return "" if value is None else printable(str(value))
