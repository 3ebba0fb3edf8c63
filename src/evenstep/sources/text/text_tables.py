"""Reads the rows of text files to the letter: CSV, TSV, JSON Lines, or a document a file."""

import csv
import io
import itertools
import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from evenstep.errors import UserError
from evenstep.sources.formats.tables import TableOptions, json_objects, simplified
from evenstep.sources.formats.text import LONGEST, lines_of, not_text, open_text, too_long

BLOCK = 2**18  # characters

Quoting = Literal["csv", "none"]
Rows = Iterator[tuple[str, dict[str, Any]]]  # each row's place, for messages, and its cells


@dataclass(frozen=True)
class TextOptions(TableOptions):
    quoting: Quoting | None = None


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def document_rows(path: Path, options: TextOptions) -> Rows:
    blocks = list(itertools.islice(text_blocks(path, options), LONGEST // BLOCK + 1))
    if sum(map(len, blocks)) > LONGEST:
        raise too_long(str(path))
    yield str(path), {"text": "".join(blocks)}


def text_blocks(path: Path, options: TextOptions) -> Iterator[str]:
    with open_text(path, options.encoding, None) as file:
        while block := file.read(BLOCK):
            if "\0" in block:
                raise not_text(path, options.encoding, "dataset.encoding")
            yield block


def json_rows(path: Path, options: TextOptions) -> Rows:
    """JSON Lines or, in a `.json` file, one list of objects."""
    with open_text(path, options.encoding, None) as file:
        is_list = suffix_of(path) == ".json" and file.read(4096).lstrip().startswith("[")
        file.seek(0)
        if not is_list:
            found = json_objects(path, lines_of(file, path))
            yield from ((f"{path}, line {number}", row) for number, row in found)
            return
        try:
            rows = json.load(file)
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {error.lineno} is not JSON: {error.msg}.") from error
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise UserError(f"{path}, item {number} is not a JSON object. Write one for each row.")
        yield f"{path}, item {number}", row


def csv_rows(path: Path, options: TextOptions) -> Rows:
    delimiter = options.separator or ("\t" if suffix_of(path) == ".tsv" else ",")
    quoting = options.quoting or ("none" if delimiter == "\t" else "csv")
    csv.field_size_limit(min(sys.maxsize, 2**31 - 1))  # a cell may be a book
    if options.quoting is None and quoting == "none" and _is_quoted(path, options):
        raise UserError(
            f"{path} has quotes around some cells, as pandas and spreadsheets write them. Other "
            "tab-separated files have no quoting.\nSet dataset.quoting=csv to take them off, or "
            "dataset.quoting=none if they are part of the text."
        )
    headings = options.header
    with open_text(path, options.encoding, "") as file:
        for line, cells in _cells(path, lines_of(file, path), delimiter, quoting):
            if headings is None:
                headings = _checked_header(path, cells, options)
            elif len(cells) < len(headings) or any(cells[len(headings) :]):
                raise UserError(
                    f"{path}, line {line} has {len(cells)} cell(s), but the table has "
                    f"{len(headings)} column(s).\nPut quotes around a cell that holds a "
                    f"{delimiter!r} or a line break, with dataset.quoting=csv. If another "
                    "character separates the cells, set dataset.delimiter."
                )
            elif [cell.lstrip("\ufeff") for cell in cells] != headings:  # joined files repeat it
                yield f"{path}, line {line}", dict(zip(headings, cells, strict=False))


def _cells(
    path: Path, lines: Iterable[str], delimiter: str, quoting: str
) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the line on which it starts."""
    style: Any = csv.QUOTE_NONE if quoting == "none" else csv.QUOTE_MINIMAL
    reader, line = csv.reader(lines, delimiter=delimiter, quoting=style, strict=True), 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line} has a quote that is left open or stands inside a cell: {error}.\n"
            "Write such a quote twice, with quotes around the cell. If the file has no quoting, "
            "set dataset.quoting=none. If its cells are not separated by "
            f"{delimiter!r}, set dataset.delimiter."
        ) from error


def _checked_header(path: Path, cells: list[str], options: TextOptions) -> list[str]:
    if any("\0" in cell for cell in cells):
        raise not_text(path, options.encoding, "dataset.encoding")
    named = [simplified(cell) for cell in cells if cell.strip()]
    if twice := next((each for each in named if named.count(each) > 1), None):
        raise UserError(
            f"{path} has two columns named {twice[:40]!r}.\nRename one or, if the file has no "
            "header, name its columns, as in 'dataset.header=[label,text]'"
        )
    return [cell.lstrip("\ufeff") for cell in cells]


def _is_quoted(path: Path, options: TextOptions) -> bool:
    """Whether a tab-separated file has quotes, and only where a CSV writer would put them."""
    raw: list[str] = []

    def remembered(lines: Iterable[str]) -> Iterator[str]:
        for line in lines:
            raw.append(line)
            yield line

    has_quotes = False
    with open_text(path, options.encoding, "") as file:
        try:
            reader = csv.reader(remembered(lines_of(file, path)), "excel-tab", strict=True)
            for number, cells in enumerate(reader):
                if '"' in (stored := "".join(raw)):
                    if number == 0 and options.header is None:  # a writer that quotes all texts
                        return True
                    csv.writer(written := io.StringIO(), "excel-tab").writerow(cells)
                    if written.getvalue().rstrip("\r\n") != stored.rstrip("\r\n"):
                        return False
                    has_quotes = True
                raw.clear()
        except csv.Error:
            return False
    return has_quotes
