"""Reads tables: CSV and TSV as spreadsheets export them, plain lists, and JSON Lines."""

import csv
import io
import itertools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from evenstep.errors import UserError
from evenstep.sources.decoding import SUFFIXES
from evenstep.sources.formats.text import read_text

JSON_SUFFIXES = (".jsonl", ".ndjson")
_DELIMITERS = ",;\t|"
_ROWS_BEFORE_HEADER = 20
# In a list with spaces between its cells, a path with spaces ends at its extension.
_LEADING_PATH = re.compile(rf'([^"]*?(?:{"|".join(map(re.escape, SUFFIXES))}))\s+(.*)', re.I)

Columns = Mapping[str, Sequence[str]]  # each column's accepted headings, the best first
_Rows = Iterator[tuple[int, list[str]]]


class NoHeader(UserError):
    """A table lacks a column that is needed. `cells` is the row most likely to be its header."""

    def __init__(self, message: str, cells: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.cells = list(cells)


@dataclass(frozen=True)
class TableOptions:
    """The keys that every reader of tables takes. None leaves each to the reader's default."""

    header: list[str] | None = None  # the headings of a table that has no header row
    delimiter: str | None = None
    encoding: str | None = None
    group: str = "dataset"  # of the config, for messages

    @property
    def separator(self) -> str | None:
        """`delimiter` as one character. A tab is hard to type."""
        found = "\t" if self.delimiter in ("tab", "\\t") else self.delimiter
        if found is not None and len(found) != 1:
            raise UserError(f"{self.group}.delimiter={found}, but it must be one character or tab.")
        return found


@dataclass
class Table:
    """A table whose header has been found."""

    path: Path
    headings: list[str]  # as the file spells them
    names: list[str]  # the column that each heading stands for, or ""
    notes: list[str]
    delimiter: str
    header_line: int  # 0 if there is no header
    lines: Callable[[], _Rows]

    def heading(self, name: str) -> str:
        """The heading of a column."""
        return self.headings[self.names.index(name)]

    def others(self) -> dict[int, str]:
        """The headings of the columns that are not read, by position."""
        return {n: each for n, each in enumerate(self.headings) if each and not self.names[n]}

    def rows(self) -> Iterator[tuple[str, list[str]]]:
        """Each row's place, for error messages, and a cell for each heading."""
        width, header = len(self.names), list(map(simplified, self.headings))
        for line, cells in self.lines():
            if line <= self.header_line:
                continue
            place = f"{self.path}, line {line}"
            if any(cells[width:]):
                raise UserError(
                    f"{place} has {len(cells)} cells, but the table has {width} column(s).\n"
                    f"Put quotes around a cell that holds a {self.delimiter!r}."
                )
            cells = cells[:width] + [""] * (width - len(cells))
            # Joined files repeat their header.
            read = (n for n, name in enumerate(self.names) if name)
            if not (self.header_line and all(simplified(cells[n]) == header[n] for n in read)):
                yield place, cells


def read_table(
    path: Path,
    columns: Columns,
    required: Sequence[str],
    without_header: Callable[[list[str]], Sequence[str] | None],
    options: TableOptions,
) -> Table:
    """Finds a table's delimiter and header.

    Args:
        path: The file.
        columns: The accepted headings of each column, simplified.
        required: The columns that a header must have.
        without_header: Gets the first row of a table with no header, and returns its headings,
            or None if it does not know them.
        options: What the config states.
    """
    text, notes = read_text(path, options.encoding, f"{options.group}.encoding"), []
    if not text.strip():
        raise UserError(f"{path} is empty.\nStart it with the line: {','.join(required)}")
    if path.suffix.lower() in (*JSON_SUFFIXES, ".json"):
        headings = list(dict.fromkeys(key for _, row in _objects(path, text) for key in row))
        delimiter, line, lines = "", 0, partial(_json_rows, path, text, headings)
    else:
        delimiter, line, headings = _find_header(
            path, text, columns, required, without_header, options.separator
        )
        lines = partial(_rows, path, text, delimiter)
    names = _names(headings, columns)
    if missing := [name for name in required if name not in names]:
        wanted = " and ".join(f"`{columns[name][0]}`" for name in missing)
        raise NoHeader(f"{path} has no header row that names {wanted}.", headings)
    for name in set(names) - {""}:
        if names.count(name) > 1:
            raise UserError(f"{path} has two columns that could be its {name}. Rename one.")
    if above := sum(1 for _ in itertools.takewhile(lambda row: row[0] < line, lines())):
        notes.append(f"Left out of {path.name}: {above} row(s) above its header.")
    return Table(path, headings, names, notes, delimiter, line, lines)


def simplified(heading: str) -> str:
    """A heading without its case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]", "", canonical(heading).lower())


def canonical(label: str) -> str:
    """One Unicode form, since macOS may store accented letters decomposed."""
    return unicodedata.normalize("NFC", label)


def _find_header(
    path: Path,
    text: str,
    columns: Columns,
    required: Sequence[str],
    without_header: Callable[[list[str]], Sequence[str] | None],
    stated: str | None,
) -> tuple[str, int, list[str]]:
    """The delimiter, the header's line and the headings. Failing that, the likeliest ones."""
    tried = [stated] if stated else [_DELIMITERS, " "]  # spaces are in titles and names too
    tops = {
        d: list(itertools.islice(_rows(path, text[:65536], d, False), _ROWS_BEFORE_HEADER))
        for d in "".join(tried)
    }
    for delimiters in tried:
        found = [
            (delimiter, line, cells)
            for delimiter in delimiters
            for line, cells in tops[delimiter]
            if set(required) <= set(_names(cells, columns))
            if delimiter != " " or len(cells) == _usual_width(tops[" "])
        ]
        if found:
            # On a tie, avoid the comma: in a one-column table it is a decimal comma.
            return max(found, key=lambda f: (len(f[2]), -f[1], f[0] != ","))
        for delimiter in reversed(delimiters):
            if tops[delimiter] and (given := without_header(tops[delimiter][0][1])):
                return delimiter, 0, list(given)
    delimiter = max(tried[0], key=lambda d: _usual_width(tops[d]))
    delimiter = delimiter if _usual_width(tops[delimiter]) > 1 else tried[-1]
    width = _usual_width(tops[delimiter])
    first = next((cells for _, cells in tops[delimiter] if len(cells) == width), [])
    wanted = " and ".join(f"`{columns[name][0]}`" for name in required)
    raise NoHeader(f"{path} has no header row that names {wanted}.", first)


def _usual_width(rows: list[tuple[int, list[str]]]) -> int:
    widths = Counter(len(cells) for _, cells in rows)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _names(cells: list[str], columns: Columns) -> list[str]:
    """The column name of each header cell. If several match a column, its first heading wins."""
    headings = list(map(simplified, cells))
    chosen = {
        next((h for h in known if h in headings), None): name for name, known in columns.items()
    }
    return [chosen.get(heading, "") for heading in headings]


def _rows(path: Path, text: str, delimiter: str, strict: bool = True) -> _Rows:
    lines: Iterator[str] = io.StringIO(text, newline="")
    if delimiter == " ":
        lines = map(_with_its_path_quoted, lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip().strip("\ufeff\u200b") for cell in row]
            if any(cells):
                yield reader.line_num, cells
    except csv.Error as error:
        if strict:
            raise UserError(
                f"{path}, line {reader.line_num}: {error}. Is a quote left open?"
            ) from error


def _with_its_path_quoted(line: str) -> str:
    line = re.sub(r"[\t\xa0]", " ", line.strip())
    return f'"{found[1]}" {found[2]}' if (found := _LEADING_PATH.fullmatch(line)) else line


def json_objects(path: Path, lines: Iterable[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """The rows of JSON Lines, each with its line's number."""
    for number, line in enumerate(lines, 1):
        if not (line := line.strip().lstrip("\ufeff")):
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise UserError(
                f"{path}, line {number} is not a JSON object.\n"
                'Write one on each line, as in {"column": "value", "label": "cat"}.'
            )
        yield number, row


def _objects(path: Path, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    return json_objects(path, io.StringIO(text, newline=None))


def _json_rows(path: Path, text: str, headings: list[str]) -> _Rows:
    def cell(value: object) -> str:
        if value is None or value != value:  # pandas writes a missing value as NaN
            return ""
        return value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    for number, row in _objects(path, text):
        yield number, [cell(row.get(heading)) for heading in headings]
