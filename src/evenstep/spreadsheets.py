"""CSV in which users' text stays text."""

import csv
import io
from collections.abc import Iterable, Sequence


def csv_text(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(map(_defused, headings))
    writer.writerows(map(_defused, row) for row in rows)
    return text.getvalue()


def _defused(value: object) -> object:
    """A spreadsheet would run a cell that starts like a formula."""
    starts_a_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if starts_a_formula else value
