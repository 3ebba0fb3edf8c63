"""CSV in which users' text stays text."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence


def csv_text(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(map(_defused, headings))
    writer.writerows(map(_defused, row) for row in rows)
    return text.getvalue()


def read_csv(lines: Iterable[str]) -> Iterator[list[str]]:
    """What `csv_text` wrote, however long a cell is."""
    csv.field_size_limit(2**31 - 1)
    return csv.reader(lines)


def _defused(value: object) -> object:
    """A spreadsheet would run a cell that starts like a formula."""
    starts_a_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if starts_a_formula else value
