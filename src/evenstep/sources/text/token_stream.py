"""Rows of tokens from a streamed corpus, which is tokenized and packed as it is read."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from evenstep.sources.text.documents import Documents
from evenstep.sources.text.token_rows import Batch, check_too_long, learned, packed_row
from evenstep.sources.text.token_writer import TokenWriter


@dataclass(eq=False)
class TokenStream(IterableDataset[Batch]):
    """Each shard is packed by itself. A piece has two rows: tokens, and 1 if they bear a loss."""

    rows: Any  # a stream of Hugging Face's `datasets`
    documents: Documents
    tokenizer: str
    context: int
    is_packed: bool  # with whole documents
    too_long: str
    content_id: str | None
    plan_notes: list[str]

    def __post_init__(self) -> None:
        self.tokens_per_record = self.context
        self.vocabulary_size = len(self.documents.tokenizer)
        self._pending: list[np.ndarray] = []  # the pieces that are read, and in no row yet
        self._loaded: dict[str, Any] | None = None  # a state, until `rows` has moved on from it

    def __iter__(self) -> Iterator[Batch]:
        self._pending = [piece.numpy() for piece in (self._loaded or {}).get("pending", ())]
        yield from self._full_rows()
        label = self.documents.source.label(self.documents.split)
        for row in self.rows:
            self._loaded = None
            self._pending += self._pieces(row, f"a row of {label}")
            yield from self._full_rows()
        if self.is_packed and self._pending:
            yield self._take_row()

    @property
    def num_shards(self) -> int:
        return self.rows.num_shards

    def shard(self, num_shards: int, index: int) -> "TokenStream":
        return replace(self, rows=self.rows.shard(num_shards, index))

    def state_dict(self) -> dict[str, Any]:
        rows = self.rows.state_dict() if self._loaded is None else self._loaded["rows"]
        return {"format": 1, "rows": rows, "pending": list(map(torch.tensor, self._pending))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows.load_state_dict(state["rows"])
        self._loaded = state

    def _full_rows(self) -> Iterator[Batch]:
        while sum(piece.shape[1] for piece in self._pending) >= self.context:
            yield self._take_row()

    def _take_row(self) -> Batch:
        if self.is_packed:
            ends = np.cumsum([piece.shape[1] for piece in self._pending])
            count = ends.searchsorted(self.context, "right")
            taken, self._pending = self._pending[:count], self._pending[count:]
            row = packed_row(((ids, bears == 1) for ids, bears in taken), self.context)
        else:
            joined = np.hstack(self._pending) if len(self._pending) > 1 else self._pending[0]
            row = {"input_ids": joined[0, : self.context]}
            self._pending = [joined[:, self.context :]]
        return {name: torch.tensor(array) for name, array in row.items()}

    def _pieces(self, row: dict[str, Any], place: str) -> list[np.ndarray]:
        (document,), file = self.documents.of_row(row, place), io.BytesIO()
        written = TokenWriter(self.documents.tokenizer, file, np.int64).write([document])
        if not len(tokens := np.frombuffer(file.getvalue(), np.int64)):
            return []
        turns, prompts = None if document.marked is None else written["turns"], written["prompts"]
        piece = np.stack([tokens, learned(0, len(tokens), prompts[0], turns)])
        if not self.is_packed or len(tokens) <= self.context:
            return [piece]
        check_too_long(written["lengths"], prompts, document.place, self.context, self.too_long)
        # A piece starts with the last token of the one before, so that every token is predicted.
        starts = range(0, len(tokens) - 1, self.context - 1)
        kept = {"split": starts, "truncate": starts[:1], "skip": starts[:0]}[self.too_long]
        return [piece[:, start : start + self.context] for start in kept]
