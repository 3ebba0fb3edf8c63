"""Reads CSV, TSV and Parquet files into columns of text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from evenstep.errors import UserError, missing_extra, nearest
from evenstep.sources.formats.tables import (
    NoHeader,
    TableOptions,
    canonical,
    read_table,
    simplified,
)

PARQUET = (".parquet", ".pq")
SUFFIXES = (".csv", ".tsv", *PARQUET)
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+")
_MOMENT = re.compile(r"(\d{4}-\d\d-\d\d)[ T](\d\d:\d\d:\d\d)(?:\.0+)?(?:Z|\+00:00)?")


class NoColumn(UserError):
    pass


@dataclass(frozen=True)
class Cells:
    name: str  # of the file, for messages
    columns: dict[str, list[str]]  # by heading
    places: list[str]  # each row's file and line
    notes: Sequence[str] = ()

    def heading(self, wanted: str, why: str) -> str:
        """As the file spells it. `why` says what asks for it."""
        alike = [heading for heading in self.columns if simplified(heading) == simplified(wanted)]
        if wanted in self.columns or len(alike) == 1:
            return wanted if wanted in self.columns else alike[0]
        raise _no_column(self.name, wanted, why, list(self.columns))

    def rows(self, chosen: Sequence[int]) -> "Cells":
        columns = {name: [cells[row] for row in chosen] for name, cells in self.columns.items()}
        return replace(self, columns=columns, places=[self.places[row] for row in chosen])


def category(cell: str) -> str:
    """One spelling for what pandas, Parquet and spreadsheets each write in their own way."""
    if cell.lower() in ("true", "false"):
        return cell.lower()
    if moment := _MOMENT.fullmatch(cell):
        return moment[1] if moment[2] == "00:00:00" else f"{moment[1]} {moment[2]}"
    return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(cell)) else canonical(cell)


def read_cells(paths: Sequence[Path], needed: str, why: str, options: TableOptions) -> Cells:
    """The files' rows, one after another. A CSV's header is the row with the `needed` heading."""
    first, *others = (
        _read_parquet(path)
        if path.suffix.lower() in PARQUET
        else _read_csv(path, needed, why, options)
        for path in paths
    )
    first.heading(needed, why)
    for other in others:
        if other.columns.keys() != first.columns.keys():
            raise UserError(f"{other.name} has other columns than {first.name}. Make them alike.")
        first.places.extend(other.places)
        for heading, cells in other.columns.items():
            first.columns[heading] += cells
    if not first.places:
        raise UserError(f"{first.name} has a header and no rows.")
    return first


def _read_csv(path: Path, needed: str, why: str, options: TableOptions) -> Cells:
    try:
        table = read_table(path, {needed: [simplified(needed)]}, [needed], lambda _: None, options)
    except NoHeader as error:
        raise _no_column(str(path), needed, why, error.cells) from error
    headings = _distinct(path, table.headings)
    columns: list[list[str]] = [[] for _ in headings]
    places = []
    # With every column named, only a row that repeats the whole header is taken for one.
    for place, cells in replace(table, names=headings).rows():
        places.append(place)
        for column, cell in zip(columns, cells, strict=True):
            column.append(cell)
    return Cells(str(path), dict(zip(headings, columns, strict=True)), places, table.notes)


def _read_parquet(path: Path) -> Cells:
    if find_spec("pyarrow") is None:
        raise missing_extra("A Parquet file", "parquet")
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.read_table(path)
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"{path} cannot be read as Parquet: {error}") from error
    columns = {}
    for heading, column in zip(_distinct(path, table.column_names), table.columns, strict=True):
        try:
            texts = column.cast(pyarrow.large_string()).to_pylist()
        except pyarrow.ArrowException as error:
            raise UserError(
                f"the column `{heading}` of {path} holds {column.type}, and not one number or text "
                "for each row.\nSave the table without it, or with a column for each part."
            ) from error
        columns[heading] = [(text or "").strip() for text in texts]
    return Cells(str(path), columns, [f"{path}, row {row}" for row in range(1, len(table) + 1)])


def _distinct(path: Path, headings: Sequence[str]) -> list[str]:
    named = [canonical(name).strip() or f"Unnamed: {n}" for n, name in enumerate(headings)]
    for heading in named:
        if named.count(heading) > 1:
            raise UserError(f"{path} has two columns named `{heading}`. Rename one.")
    return named


def _no_column(file: str, wanted: str, why: str, headings: list[str]) -> NoColumn:
    return NoColumn(f"{file} has no column `{wanted}`, which {why}.\n{nearest(wanted, headings)}")
