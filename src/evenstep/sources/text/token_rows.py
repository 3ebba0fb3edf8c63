"""Rows of tokens of one length, so that a batch is a number of tokens."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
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
from evenstep.sources.text.token_files import TokenFiles
from evenstep.sources.text.tokenizer import load_tokenizer

Batch = dict[str, torch.Tensor]
_DOCUMENTS_AT_ONCE = 4096


def learned(start: int, stop: int, prompt_end: int, turns: Ints | None) -> np.ndarray:
    """Whether each token from `start` to `stop` bears a loss."""
    places = np.arange(start, stop)
    return places >= prompt_end if turns is None else turns.searchsorted(places, "right") % 2 == 1


def packed_row(documents: Iterable[Sequence[np.ndarray]], context: int) -> dict[str, np.ndarray]:
    """From each one's tokens, and which bear a loss. `position_ids` restart for the padding too."""
    ids, places = np.zeros((2, context), np.int64)
    labels, at = np.full(context, IGNORED), 0
    for tokens, is_learned in documents:
        own = slice(at, at := at + len(tokens))
        ids[own], places[own] = tokens, np.arange(len(tokens))
        # Nothing of its own comes before a document's first token to predict it from.
        labels[own] = np.where(is_learned & (places[own] > 0), ids[own], IGNORED)
    places[at:] = np.arange(context - at)
    return {"input_ids": ids, "position_ids": places, "labels": labels}


def marked_text(tokenizer: str, tokens: np.ndarray, is_learned: np.ndarray) -> str:
    """Unless all of it bears a loss, what does is in «»."""
    decode = load_tokenizer(tokenizer).decode
    if is_learned.all():
        return decode(tokens.tolist())
    edges = [0, *(np.flatnonzero(np.diff(is_learned)) + 1), len(tokens)]
    texts = ((decode(tokens[a:b].tolist()), is_learned[a]) for a, b in itertools.pairwise(edges))
    return "".join(f"«{text}»" if bears_a_loss else text for text, bears_a_loss in texts)


class TokenRows:
    """The joined documents, cut into rows. What is left after the last row is not used."""

    vocabulary_size: int
    tokenizer: str
    remote: RemoteReader | None = None

    def __init__(self, cache: TokenCache | TokenFiles, context: int) -> None:
        self.cache, self.tokens_per_record, self.context = cache, context, context
        self.content_id = cache.facts["hash"]
        self.plan_notes: list[str] = []
        # Of a selection of documents: where each starts in the cache, and how many come before.
        self.starts: Ints | None = None
        self.before: Ints | None = None

    @cached_property
    def tokens(self) -> Any:
        if self.remote is not None and isinstance(self.cache, TokenCache):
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
        if isinstance(self.tokens, np.ndarray) and self.starts is None:
            rows = self.tokens[: len(self) * self.context].reshape(-1, self.context)[records]
        else:
            pieces = [self.tokens[span] for record in records for span in self._spans(record)]
            rows = np.concatenate(pieces).reshape(-1, self.context)
        return {"input_ids": torch.from_numpy(rows.astype(np.int64))}

    def text_of(self, record: int) -> dict[str, str]:
        """By source document. Where not all of it bears a loss, what does is in «»."""
        ends, prompts, texts = self.cache.array("ends"), self.cache.array("prompts"), {}
        for span in self._spans(record):
            first, last = ends.searchsorted([span.start, span.stop - 1], "right")
            for number in range(first, last + 1):
                begins = ends[number - 1] if number else 0
                start, stop = max(span.start, begins), min(span.stop, ends[number])
                is_learned = learned(start, stop, begins + prompts[number], self.cache.turns)
                text = marked_text(self.tokenizer, self.tokens[start:stop], is_learned)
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

    def __init__(self, cache: TokenCache | TokenFiles, context: int, too_long: str) -> None:
        super().__init__(cache, context)
        self.too_long = too_long
        lengths = np.diff(cache.array("ends"), prepend=0)
        if (long := lengths > context).any():
            prompts, first = cache.array("prompts")[long], cache.place_of(int(long.argmax()))
            self.plan_notes.append(check_too_long(lengths[long], prompts, first, context, too_long))
        self._lay_out(np.arange(len(lengths)))
        if len(self):
            kind = "documents" if cache.turns is None else "conversations"
            count = len(lengths) - (long.sum() if too_long == "skip" else 0)
            padding = 1 - self.token_count / (len(self) * context)
            self.plan_notes.append(
                f"{count:,} {kind} fill {len(self):,} rows, with {padding:.0%} padding."
            )

    def __len__(self) -> int:
        return len(self.firsts) - 1

    def gather(self, records: Ints) -> Batch:
        rows = [packed_row(self._documents(record), self.context) for record in records]
        return {name: torch.from_numpy(np.stack([row[name] for row in rows])) for name in rows[0]}

    def _documents(self, record: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        prompts = self.prompts[self.firsts[record] : self.firsts[record + 1]]
        for span, prompt in zip(self._spans(record), prompts, strict=True):
            prompt_end = span.start + prompt
            yield self.tokens[span], learned(span.start, span.stop, prompt_end, self.cache.turns)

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


def check_too_long(lengths: Ints, prompts: Ints, first: str, context: int, rule: str) -> str:
    """Of the documents that are longer than a row. Returns a note on what becomes of them."""
    what = f"{len(lengths):,} document(s) are longer than dataset.context={context}"
    longer = f"The first is {first}. Set dataset.context={lengths.max()}, which the longest needs"
    if rule == "refuse":
        rules = "truncate or skip" if prompts.any() else "split, truncate or skip"
        raise UserError(f"{what}.\n{longer}, or dataset.too_long={rules}.")
    if rule == "split" and prompts.any():
        raise UserError(
            f"{what}, and an answer cannot be split from its prompt.\n"
            f"{longer}, or dataset.too_long=truncate or skip."
        )
    if rule == "truncate" and (lost := (prompts >= context).sum()):
        refuse(
            "answers",
            f"in {lost:,} document(s) the prompt alone fills dataset.context={context}, "
            f"so the whole answer would be cut off.\n{longer}, or dataset.too_long=skip.",
        )
    fates = {"split": "go on in the next rows", "truncate": "are cut", "skip": "are left out"}
    return f"{what}, and {fates[rule]}."
