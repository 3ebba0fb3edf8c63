"""Tokenizes documents into a file, a bounded amount of text at a time."""

import itertools
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from evenstep.errors import UserError
from evenstep.sources.record_keys import group_of_cell
from evenstep.sources.text.long_texts import encode_in_parts
from evenstep.sources.text.text_tables import BLOCK
from evenstep.sources.text.tokenizer import encode

_BATCH = 8 * BLOCK  # characters. A fast tokenizer shares a list of texts out over the cores


class Marked(NamedTuple):
    tokens: list[int]
    turns: list[tuple[int, int]]  # the start and the stop of each stretch that bears a loss


class Document(NamedTuple):
    place: str  # for messages
    cells: dict[str, Any]  # by the config keys of their columns. A file's text comes in blocks
    marked: Marked | None = None  # in place of a text, if its reader has tokenized it


class TokenWriter:
    """Every document ends with one end-of-text token. Empty ones are left out."""

    def __init__(self, tokenizer: Any, file: IO[bytes], dtype: Any) -> None:
        self.tokenizer, self.file, self.dtype = tokenizer, file, dtype
        self.lengths: list[int] = []
        self.prompts: list[int] = []
        self.groups: list[int] = []
        self.places: list[str] = []
        self.turns: list[int] = []  # starts and stops, counted from the file's first token
        self._written = 0

    def write(self, documents: Iterable[Document]) -> dict[str, Any]:
        """Returns the length, the prompt's length, the place, any group and any turns of each."""
        short: list[tuple[Document, str]] = []
        size = 0
        for document in documents:
            if document.marked is not None:
                self._write_marked(document, document.marked)
                continue
            blocks = _blocks(document)
            start = list(itertools.islice(blocks, 2))
            if len(start) == 1 and start[0].strip():
                short.append((document, start[0]))
                size += len(start[0]) + len(document.cells.get("prompt_column") or "")
            if len(start) > 1 or size > _BATCH:
                self._write_short(short)
                short, size = [], 0
            if len(start) > 1:
                self._write_long(document, itertools.chain(start, blocks))
        self._write_short(short)
        return {
            "lengths": np.array(self.lengths, np.int64),
            "prompts": np.array(self.prompts, np.int64),
            "places": np.array(self.places, str),
            "turns": np.array(self.turns, np.int64),
            "groups": np.array(self.groups, np.uint64).view(np.int64),
        }

    def _write_marked(self, document: Document, marked: Marked) -> None:
        self.turns += [self._written + edge for turn in marked.turns for edge in turn]
        self._note(document, self._put(marked.tokens), marked.turns[0][0])

    def _write_short(self, short: list[tuple[Document, str]]) -> None:
        if not short:
            return
        documents, texts = map(list, zip(*short, strict=True))
        bodies = encode(self.tokenizer, texts, "prompt_column" not in documents[0].cells)
        for document, head, body in zip(documents, self._heads(documents), bodies, strict=True):
            self._write_document(document, head, [body])

    def _write_long(self, document: Document, blocks: Iterator[str]) -> None:
        leading = []
        for block in blocks:
            leading.append(block)
            if block.strip():
                text, starts = (
                    itertools.chain(leading, blocks),
                    "prompt_column" not in document.cells,
                )
                parts = encode_in_parts(self.tokenizer, text, starts, document.place)
                self._write_document(document, self._heads([document])[0], parts)
                return

    def _heads(self, documents: list[Document]) -> list[list[int]]:
        if "prompt_column" not in documents[0].cells:
            return [[] for _ in documents]
        found = encode(self.tokenizer, [each.cells["prompt_column"] or "" for each in documents])
        return [each[:-1] if each[-1:] == [self.tokenizer.eos_token_id] else each for each in found]

    def _write_document(
        self, document: Document, head: list[int], body: Iterable[list[int]]
    ) -> None:
        end, length = [self.tokenizer.eos_token_id], self._put(head)
        last: list[int] = []
        for part in body:
            length += self._put(part)
            last = part[-1:] or last
        length += self._put([] if last == end else end)  # some tokenizers add it themselves
        self._note(document, length, len(head))

    def _note(self, document: Document, length: int, prompt: int) -> None:
        self.lengths.append(length)
        self.prompts.append(prompt)
        self.places.append(document.place)
        if "group_column" in document.cells:
            self.groups.append(group_of_cell(document.cells["group_column"], document.place))

    def _put(self, tokens: list[int]) -> int:
        if tokens:
            self.file.write(np.array(tokens, self.dtype).tobytes())
        self._written += len(tokens)
        return len(tokens)


def _blocks(document: Document) -> Iterator[str]:
    if isinstance(text := document.cells["text_column"], Iterator):
        return text
    for key in ("text_column", "prompt_column"):
        if not isinstance(cell := document.cells.get(key), str | None):
            raise UserError(
                f"{document.place} has {str(cell)[:40]} in dataset.{key}, which is not text."
            )
    return (text[at : at + BLOCK] for at in range(0, len(text or ""), BLOCK))
