"""Rows of tokens of one length, so that a batch is a number of tokens."""

import copy
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch

from evenstep.errors import UserError
from evenstep.refusals import refuse
from evenstep.rng import Ints, Keys
from evenstep.sources.index import Index, cached
from evenstep.sources.record_keys import keys_of
from evenstep.sources.remote import RemoteReader
from evenstep.sources.text.huggingface import IGNORED
from evenstep.sources.text.token_cache import RemoteTokens, TokenCache
from evenstep.sources.text.tokenizer import load_tokenizer

Batch = dict[str, torch.Tensor]
_DOCUMENTS_AT_ONCE = 4096


class TokenRows:
    """The joined documents, cut into rows. What is left after the last row is not used."""

    vocabulary_size: int
    tokenizer: str
    remote: RemoteReader | None = None

    def __init__(self, cache: TokenCache, context: int) -> None:
        self.cache, self.tokens_per_record, self.context = cache, context, context
        self.content_id = cache.facts["hash"]
        self.plan_notes: list[str] = []
        # Of a selection of documents: where each starts in the cache, and how many come before.
        self.starts: Ints | None = None
        self.before: Ints | None = None

    @cached_property
    def tokens(self) -> Any:
        if self.remote is not None:
            return RemoteTokens(self.cache.folder, self.remote)
        return self.cache.array("tokens")

    def __getstate__(self) -> dict[str, Any]:
        """A worker maps the file again, rather than get a copy."""
        return {key: value for key, value in vars(self).items() if key != "tokens"}

    @property
    def token_count(self) -> int:
        return len(self.tokens) if self.before is None else int(self.before[-1])

    def __len__(self) -> int:
        return self.token_count // self.context

    def __getitem__(self, record: int) -> Batch:
        return {name: rows[0] for name, rows in self.gather(np.array([record])).items()}

    def gather(self, records: Ints) -> Batch:
        """The collated items."""
        if self.remote is None and self.starts is None:
            rows = self.tokens[: len(self) * self.context].reshape(-1, self.context)[records]
        else:
            pieces = [self.tokens[span] for record in records for span in self._spans(record)]
            rows = np.concatenate(pieces).reshape(-1, self.context)
        return {"input_ids": torch.from_numpy(rows.astype(np.int64))}

    def text_of(self, record: int) -> dict[str, str]:
        """By source document. Where there are prompts, what bears a loss is in «»."""
        ends, prompts, texts = self.cache.array("ends"), self.cache.array("prompts"), {}
        decode = load_tokenizer(self.tokenizer).decode
        for span in self._spans(record):
            first, last = ends.searchsorted([span.start, span.stop - 1], "right")
            for number in range(first, last + 1):
                begins = ends[number - 1] if number else 0
                start, stop = max(span.start, begins), min(span.stop, ends[number])
                tokens = self.tokens[start:stop].tolist()
                unlearned = max(begins + prompts[number] - start, 0)
                text = decode(tokens[unlearned:])
                text = f"{decode(tokens[:unlearned])}«{text}»" if unlearned else text
                texts[self.cache.place_of(number)] = text
        return texts

    def read_ahead(self, records: Ints) -> None:
        if self.remote is not None:
            spans = (span for record in records for span in self._spans(record))
            self.remote.read_ahead(map(self.tokens.piece, spans))

    def checked(self, split: str) -> "TokenRows":
        if not len(self):
            raise UserError(
                f"dataset.{split} has {self.token_count:,} tokens, which fill no row of "
                f"dataset.context={self.context}.\nCheck dataset.text_column, lower "
                "dataset.context, or change dataset.val_fraction."
            )
        return self

    def select(self, documents: Ints, split: str) -> "TokenRows":
        """Rows of only these documents."""
        chosen = copy.copy(self)
        chosen.plan_notes = []
        chosen._lay_out(documents)
        return chosen.checked(split)

    def document_keys(self) -> Keys:
        """A hash of each document's tokens."""

        def documents() -> Iterator[bytes]:
            bounds = np.concatenate([[0], self.cache.array("ends")])
            for first in range(0, len(bounds) - 1, _DOCUMENTS_AT_ONCE):
                own = bounds[first : first + _DOCUMENTS_AT_ONCE + 1]
                block = self.tokens[own[0] : own[-1]]
                yield from (each.tobytes() for each in np.split(block, own[1:-1] - own[0]))

        def build() -> tuple[Index, list[str]]:
            return {"keys": keys_of(documents())}, []

        return cached("documents", self.content_id, build)["keys"]

    def document_groups(self) -> Keys | None:
        return self.cache.array("groups") if (self.cache.folder / "groups.npy").exists() else None

    def _lay_out(self, documents: Ints) -> None:
        bounds = np.concatenate([[0], self.cache.array("ends")])
        # Neighbours are joined, so that a row is read in as few pieces as can be.
        is_first = np.diff(documents, prepend=-2) > 1
        self.starts = bounds[documents[is_first]]
        ends = bounds[documents[np.roll(is_first, -1)] + 1]
        self.before = np.concatenate([[0], np.cumsum(ends - self.starts)])

    def _spans(self, record: int) -> list[slice]:
        start, stop = record * self.context, (record + 1) * self.context
        if self.starts is None or self.before is None:
            return [slice(start, stop)]
        before, spans = self.before, []
        for n in range(before.searchsorted(start, "right") - 1, before.searchsorted(stop)):
            shift = self.starts[n] - before[n]
            spans.append(slice(max(start, before[n]) + shift, min(stop, before[n + 1]) + shift))
        return spans


class PackedRows(TokenRows):
    """Whole documents in their order. A row takes the next ones for as long as they fit."""

    starts: Ints
    before: Ints

    def __init__(self, cache: TokenCache, context: int, too_long: str) -> None:
        super().__init__(cache, context)
        self.too_long = too_long
        lengths = np.diff(cache.array("ends"), prepend=0)
        if (long := lengths > context).any():
            self._check_too_long(lengths[long], cache.array("prompts")[long])
        self._lay_out(np.arange(len(lengths)))
        if len(self):
            count = len(lengths) - (long.sum() if too_long == "skip" else 0)
            padding = 1 - self.token_count / (len(self) * context)
            self.plan_notes.append(
                f"{count:,} documents fill {len(self):,} rows, with {padding:.0%} padding."
            )

    def __len__(self) -> int:
        return len(self.firsts) - 1

    def gather(self, records: Ints) -> Batch:
        """`position_ids` start at 0 for each document, and for the padding."""
        ids, places = (np.zeros((len(records), self.context), np.int64) for _ in range(2))
        labels = np.full_like(ids, IGNORED)
        for row, record in enumerate(records):
            at = 0
            for document in range(self.firsts[record], self.firsts[record + 1]):
                start, size = self.starts[document], self.sizes[document]
                ids[row, at : at + size] = self.tokens[start : start + size]
                places[row, at : at + size] = np.arange(size)
                # Nothing of its own comes before a document's first token to predict it from.
                learned = slice(at + max(self.prompts[document], 1), at + size)
                labels[row, learned] = ids[row, learned]
                at += size
            places[row, at:] = np.arange(self.context - at)
        arrays = {"input_ids": ids, "position_ids": places, "labels": labels}
        return {name: torch.from_numpy(each) for name, each in arrays.items()}

    def _check_too_long(self, lengths: Ints, prompts: Ints) -> None:
        what = f"{len(lengths):,} document(s) are longer than dataset.context={self.context}"
        longer = f"Set dataset.context={lengths.max()}, which the longest needs"
        if self.too_long == "refuse":
            raise UserError(f"{what}.\n{longer}, or dataset.too_long=split, truncate or skip.")
        if self.too_long == "split" and prompts.any():
            raise UserError(
                f"{what}, and an answer cannot be split from its prompt.\n"
                f"{longer}, or dataset.too_long=truncate or skip."
            )
        if self.too_long == "truncate" and (lost := (prompts >= self.context).sum()):
            refuse(
                "answers",
                f"in {lost:,} document(s) the prompt alone fills dataset.context={self.context}, "
                f"so the whole answer would be cut off.\n{longer}, or dataset.too_long=skip.",
            )
        fates = {"split": "go on in the next rows", "truncate": "are cut", "skip": "are left out"}
        self.plan_notes.append(f"{what}, and {fates[self.too_long]}.")

    def _lay_out(self, documents: Ints) -> None:
        ends, context = self.cache.array("ends"), self.context
        lengths = np.diff(ends, prepend=0)
        if self.too_long == "skip":
            documents = documents[lengths[documents] <= context]
        offsets = np.zeros(len(documents), np.int64)
        if self.too_long == "split":
            # A piece starts with the last token of the one before, so every token is predicted.
            pieces = np.maximum(-(-(lengths[documents] - 1) // (context - 1)), 1)
            documents = np.repeat(documents, pieces)
            numbers = np.arange(len(documents)) - np.repeat(np.cumsum(pieces) - pieces, pieces)
            offsets = numbers * (context - 1)
        self.starts = (ends - lengths)[documents] + offsets
        self.sizes = np.minimum(lengths[documents] - offsets, context)
        self.prompts = self.cache.array("prompts")[documents]
        self.before = np.concatenate([[0], np.cumsum(self.sizes)])
        after_row = (self.before.searchsorted(self.before + context, "right") - 1).tolist()
        firsts = [0]
        while firsts[-1] < len(documents):
            firsts.append(after_row[firsts[-1]])
        self.firsts = np.array(firsts)  # each row's first document, and the end

    def _spans(self, record: int) -> list[slice]:
        own = slice(self.firsts[record], self.firsts[record + 1])
        return list(map(slice, self.starts[own], self.starts[own] + self.sizes[own]))
