"""Reads CSV and TSV files, in the encodings and layouts that spreadsheets export."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from evenstep.errors import UserError

_ENCODINGS = ("utf-8", "utf-16le", "utf-16be", "cp1252")
_DELIMITERS = ",;\t|"
_ROWS_BEFORE_HEADER = 20
# "1,000" means 1.0 in some locales and 1000 in others.
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
# Unambiguous thousands separators: 1,200.5 and 1.200,5 and 1 200.
_GROUPED = re.compile(
    r"\d{1,3}(?:(?:(,)\d{3})+\.\d+|(?:(\.)\d{3})+,\d+|(?:([ '])\d{3})+(?:[.,]\d+)?)"
)

Cells = dict[str, str]


def read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{path} is a workbook or an archive. Save it as CSV.")
    if not content:
        return ""
    from bs4.dammit import UnicodeDammit  # only runs that read a table pay for the import

    # Tries a byte order mark, then these in turn. Whatever it finds after them is a guess.
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"])
    text = decoded.unicode_markup or ""
    if decoded.original_encoding not in _ENCODINGS or "\0" in text:
        raise UserError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    return text.rstrip("\x1a")


def read_table(
    path: Path,
    columns: Mapping[str, Sequence[str]],
    required: Sequence[str],
    without_header: Callable[[list[str]], Sequence[str] | None],
) -> Iterator[tuple[str, Cells]]:
    """Yields each row's location (for error messages) and its cells by column name.

    `columns` lists the accepted headings of each column. If no header row is found,
    `without_header` gets the first row, and returns its column names or None.
    """
    text = read_text(path)
    delimiter, header_line, names = _find_header(path, text, columns, required, without_header)
    for name in set(names) - {""}:
        if names.count(name) > 1:
            raise UserError(f"{path} has two columns that could be its {name}. Rename one.")
    for line, cells in _rows(path, text, delimiter):
        if line <= header_line:
            continue
        place = f"{path}, line {line}"
        if any(cells[len(names) :]):
            raise UserError(
                f"{place} has {len(cells)} cells, but the table has {len(names)} column(s).\n"
                f"Put quotes around a cell that holds a {delimiter!r}."
            )
        if header_line and _names(cells, columns) == names:  # a repeated header, from joined files
            continue
        yield place, dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))


def read_number(text: str, place: str) -> float:
    if _AMBIGUOUS.fullmatch(text):
        raise UserError(f"{place}: {text} could be a decimal or thousands. Write it with a point.")
    number = parse_number(text)
    if number is None or not 0 <= number < float("inf"):
        raise UserError(f"{place}: the weight {text!r} is not a number of zero or above.")
    return number


def parse_number(text: str) -> float | None:
    text = unicodedata.normalize("NFKC", text)
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1] or grouped[2] or grouped[3], "")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return None


def _find_header(
    path: Path,
    text: str,
    columns: Mapping[str, Sequence[str]],
    required: Sequence[str],
    without_header: Callable[[list[str]], Sequence[str] | None],
) -> tuple[str, int, list[str]]:
    head = text[:65536]
    tops = {
        d: list(itertools.islice(_rows(path, head, d, False), _ROWS_BEFORE_HEADER))
        for d in _DELIMITERS
    }
    found = [
        (delimiter, line, names)
        for delimiter, rows in tops.items()
        for line, cells in rows
        if set(required) <= set(names := _names(cells, columns))
    ]
    if found:
        # On a tie, avoid the comma: in a one-column table it is a decimal comma.
        return max(found, key=lambda f: (len(f[2]), -f[1], f[0] != ","))
    for delimiter in reversed(_DELIMITERS):
        if tops[delimiter] and (given := without_header(tops[delimiter][0][1])):
            return delimiter, 0, list(given)
    wanted = " and ".join(f"`{name}`" for name in required)
    cause = f"has no header row that names {wanted}" if text.strip() else "is empty"
    raise UserError(f"{path} {cause}.\nStart it with the line: {','.join(required)}")


def _names(cells: list[str], columns: Mapping[str, Sequence[str]]) -> list[str]:
    """The column name of each header cell. If several match a column, its first heading wins."""
    headings = [re.sub(r"[\s_-]", "", cell.lower()) for cell in cells]
    chosen = {
        next((h for h in known if h in headings), None): name for name, known in columns.items()
    }
    return [chosen.get(heading, "") for heading in headings]


def _rows(
    path: Path, text: str, delimiter: str, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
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


def canonical(label: str) -> str:
    return unicodedata.normalize("NFC", label)
