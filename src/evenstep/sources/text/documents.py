"""Turns the rows of a split into documents, and has them tokenized into a cache."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from evenstep.sources.text.conversations import Row, joined_prompt
from evenstep.sources.text.hub import PLACE, WHOLE, Source
from evenstep.sources.text.text_tables import text_blocks
from evenstep.sources.text.token_cache import Read, TokenCache, token_cache
from evenstep.sources.text.token_writer import Document, Marked
from evenstep.sources.text.tokenizer import identity_of

_ROWS_AT_ONCE = 100


@dataclass(frozen=True)
class Documents:
    source: Source
    split: str
    tokenizer: Any
    tokenize_row: Callable[[Row], list[Marked]] | None = None  # of a source of whole rows
    rules: str = ""  # changes whenever that could give other tokens

    def cache(self) -> TokenCache | None:
        """None if there is no such split. The cache says so too, which spares opening the files."""
        source, split = self.source, self.split
        if (origin := source.identity(split)) is None:
            if (rows := source.open(split)[0]) is None:
                return None
            origin = f"{source} {split} {rows.cache_files}"
        identity = json.dumps([origin + self.rules, identity_of(self.tokenizer)])
        cache = token_cache(identity, self.tokenizer, self._open)
        has_rows = cache.facts["documents"] or cache.facts["empty"]
        return cache if has_rows or split == "train" else None

    def of_row(self, row: dict[str, Any], place: str) -> list[Document]:
        """`place` serves for a row that does not know its file and line."""
        place = row.get(PLACE) or place
        cells = {key: row[column] for key, column in self.source.columns.items() if column in row}
        if self.tokenize_row is not None:
            whole = Row(_whole(row), place)
            return [Document(place, cells, marked) for marked in self.tokenize_row(whole)]
        if len(prompts := [key for key in cells if key.startswith("prompt_column")]) > 1:
            parts = Row({self.source.columns[key]: cells.pop(key) for key in prompts}, place)
            cells["prompt_column"] = joined_prompt(list(map(parts.text, parts.cells)))
        return [Document(place, cells)]

    def _open(self) -> tuple[int, Read]:
        source = self.source
        if (files := source.text_files(self.split)) is not None:
            return len(files), lambda span: (
                Document(str(files[n]), {"text_column": text_blocks(files[n], source.options)})
                for n in span
            )
        if (rows := source.open(self.split)[0]) is None:
            return 0, lambda _: ()
        if not source.whole_rows:
            read = {*source.columns.values(), PLACE}
            rows = rows.select_columns([name for name in rows.column_names if name in read])
        return len(rows), partial(self._in_rows, rows, source.label(self.split))

    def _in_rows(self, rows: Any, label: str, span: range) -> Iterator[Document]:
        for start in span[::_ROWS_AT_ONCE]:
            block = rows[start : min(start + _ROWS_AT_ONCE, span.stop)]
            for number, cells in enumerate(zip(*block.values(), strict=True), start):
                row = dict(zip(block, cells, strict=True))
                yield from self.of_row(row, f"{label}, row {number}")


def _whole(row: dict[str, Any]) -> dict[str, Any]:
    if row.get(WHOLE):
        return json.loads(row[WHOLE])
    return {column: _without_nulls(cell) for column, cell in row.items()}


def _without_nulls(cell: Any) -> Any:
    """Parquet gives each object the keys of all the others."""
    if isinstance(cell, dict):
        return {key: _without_nulls(value) for key, value in cell.items() if value is not None}
    return list(map(_without_nulls, cell)) if isinstance(cell, list) else cell
