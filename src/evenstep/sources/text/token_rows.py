"""`dataset=tokens`: rows of one length, so that a batch is a number of tokens."""

import json
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from evenstep.errors import UserError, require_at_least
from evenstep.rng import Ints
from evenstep.sources.digest import digest
from evenstep.sources.formats.layout import listed
from evenstep.sources.image_files import existing_root
from evenstep.sources.index import stamps
from evenstep.sources.remote import RemoteReader
from evenstep.sources.text.hub import Source, SplitNames, local_files
from evenstep.sources.text.huggingface import IGNORED
from evenstep.sources.text.token_cache import Read, RemoteTokens, TokenCache, token_cache
from evenstep.sources.text.tokenizer import identity_of, load_tokenizer
from evenstep.stores.url import is_url

Batch = dict[str, torch.Tensor]


def tokens(
    tokenizer: str,
    context: int,
    split: str = "train",
    name: str | None = None,
    root: str | None = None,
    subset: str | None = None,
    splits: SplitNames | None = None,
    documents: Sequence[str] | None = None,
    text_column: str = "text",
    prompt_column: str | None = None,
    packing: Literal["stream", "documents"] = "stream",
    too_long: Literal["refuse", "truncate", "skip"] = "refuse",
    cache_gb: float | None = None,
) -> "TokenRows | None":
    """One split, tokenized once. An item is a dict of `input_ids` and, if packed, of more.

    Args:
        tokenizer: A Hub name, a folder, or `bytes`.
        context: The tokens in a row.
        split: `train`, `val` or `test`.
        name: The dataset's name on the Hub.
        root: In place of `name`: a file or a folder of Parquet, JSON Lines, CSV or text files.
            Or token files: copies of caches, named `train`, `val` and `test`. It may be a URL.
        subset: The Hub dataset's configuration.
        splits: Each split's name on the Hub, or its files' pattern. None goes by the names.
        documents: In place of `name` and `root`: the texts themselves.
        text_column: The column of texts.
        prompt_column: A column that goes before the text, and is left out of the loss.
        packing: `stream` cuts the joined documents into rows. `documents` fills each row with whole
            ones, and adds `position_ids` and `labels`.
        too_long: What `documents` does with one that is longer than a row.
        cache_gb: For token files in an object store: keep up to so many GB of it on this disk.
    """
    require_at_least("dataset.context", context, 2)
    if prompt_column is not None and packing != "documents":
        raise UserError("dataset.prompt_column needs dataset.packing=documents.")
    columns = {"text_column": text_column} | (
        {"prompt_column": prompt_column} if prompt_column else {}
    )
    source, notes = Source(name, root, subset, splits, columns), []
    own = load_tokenizer(tokenizer)
    rows_of = partial(_rows, split, context, packing, too_long, cache_gb, len(own))
    if documents is None and root is not None and name is None:
        top = existing_root(root, "tokens")
        if (top / "train" / "cache.json").is_file():
            if not (top / split / "cache.json").is_file():
                return None
            if (cache := TokenCache(top / split)).facts["tokenizer"] != identity_of(own):
                raise UserError(
                    f"{top / split} was made with another tokenizer than {tokenizer}.\n"
                    "Set dataset.tokenizer to that one."
                )
            return rows_of(cache, [f"dataset.{split} is read from the tokens in {top / split}."])
    if documents is not None:
        origin: Any = digest(list(documents))
    elif root is not None and name is None:
        if not (files := list(map(str, local_files(root, split, splits)))):
            return None
        origin = [files, stamps(files).tolist()]
        notes.append(f"dataset.{split} is read from {listed(Path(each).name for each in files)}.")
    else:
        rows, notes = source.open(split)
        if rows is None:
            return None
        origin = [rows.cache_files, len(rows), name, subset, (splits or {}).get(split, split)]

    def opened() -> tuple[int, Read]:
        if documents is not None:
            return len(documents), lambda span: (None, list(documents[span.start : span.stop]))
        rows, found = source.open(split)
        notes[:] = found

        def read(span: range) -> tuple[list[Any] | None, list[Any]]:
            block = rows[span.start : span.stop]
            return block[prompt_column] if prompt_column else None, block[text_column]

        return len(rows), read

    cache = token_cache(json.dumps([origin, columns, identity_of(own)]), own, opened)
    where = [f"The tokens of dataset.{split} are in {cache.folder}."] if documents is None else []
    if split == "train" and documents is None:
        where.append(f"A record is a row of {context:,} tokens, by dataset.tokenizer={tokenizer}.")
    return rows_of(cache, notes + where)


def _rows(
    split: str,
    context: int,
    packing: str,
    too_long: str,
    cache_gb: float | None,
    vocabulary_size: int,
    cache: TokenCache,
    notes: list[str],
) -> "TokenRows":
    made = (
        TokenRows(cache, context) if packing == "stream" else PackedRows(cache, context, too_long)
    )
    made.vocabulary_size = vocabulary_size
    if is_url(cache.folder):
        made.remote = RemoteReader(cache_gb, made.content_id)
    if empty := cache.facts["empty"]:
        notes.append(f"Left out {empty:,} empty document(s).")
    made.plan_notes = notes + made.plan_notes
    if not len(made):
        raise UserError(
            f"dataset.{split} has {len(made.tokens):,} tokens, which fill no row of "
            f"dataset.context={context}.\nCheck dataset.text_column, or lower dataset.context."
        )
    return made


class TokenRows:
    """The joined documents, cut into rows. What is left after the last row is not used."""

    vocabulary_size: int
    remote: RemoteReader | None = None

    def __init__(self, cache: TokenCache, context: int) -> None:
        self.cache, self.tokens_per_record, self.context = cache, context, context
        self.content_id = cache.facts["hash"]
        self.plan_notes: list[str] = []

    @cached_property
    def tokens(self) -> Any:
        if self.remote is not None:
            return RemoteTokens(self.cache.folder, self.remote)
        return self.cache.array("tokens")

    def __getstate__(self) -> dict[str, Any]:
        """A worker maps the file again, rather than get a copy."""
        return {key: value for key, value in vars(self).items() if key != "tokens"}

    def __len__(self) -> int:
        return len(self.tokens) // self.context

    def __getitem__(self, record: int) -> Batch:
        return {name: rows[0] for name, rows in self.gather(np.array([record])).items()}

    def gather(self, records: Ints) -> Batch:
        """The collated items."""
        if self.remote is not None:
            found = [self.tokens[span] for record in records for span in self._spans(record)]
            return {"input_ids": torch.from_numpy(np.stack(found).astype(np.int64))}
        rows = self.tokens[: len(self) * self.context].reshape(-1, self.context)
        return {"input_ids": torch.from_numpy(rows[records].astype(np.int64))}

    def read_ahead(self, records: Ints) -> None:
        if self.remote is not None:
            spans = (span for record in records for span in self._spans(record))
            self.remote.read_ahead(map(self.tokens.piece, spans))

    def _spans(self, record: int) -> list[slice]:
        return [slice(record * self.context, (record + 1) * self.context)]


class PackedRows(TokenRows):
    """Whole documents in their order. A row takes the next ones for as long as they fit."""

    def __init__(self, cache: TokenCache, context: int, too_long: str) -> None:
        super().__init__(cache, context)
        ends, prompts = cache.array("ends"), cache.array("prompts")
        lengths = np.diff(ends, prepend=0)
        kept, long = np.arange(len(ends)), lengths > context
        if long.any():
            what = f"{long.sum():,} document(s) are longer than dataset.context={context}"
            if too_long == "refuse":
                raise UserError(
                    f"{what}; the longest has {lengths.max():,} tokens.\n"
                    "Raise it, or set dataset.too_long=truncate or skip."
                )
            self.plan_notes.append(
                f"{what}, and are {'cut' if too_long == 'truncate' else 'left out'}."
            )
            kept = kept[~long] if too_long == "skip" else kept
        self.starts, self.prompts = (ends - lengths)[kept], prompts[kept]
        self.sizes = np.minimum(lengths[kept], context)
        before = np.concatenate([[0], np.cumsum(self.sizes)])
        after_row = (np.searchsorted(before, before + context, side="right") - 1).tolist()
        firsts = [0]
        while firsts[-1] < len(kept):
            firsts.append(after_row[firsts[-1]])
        self.firsts = np.array(firsts)  # each row's first document, and the end
        if len(self):
            padding = 1 - before[-1] / (len(self) * context)
            self.plan_notes.append(
                f"{len(kept):,} documents fill {len(self):,} rows, with {padding:.0%} padding."
            )

    def __len__(self) -> int:
        return len(self.firsts) - 1

    def _spans(self, record: int) -> list[slice]:
        own = slice(self.firsts[record], self.firsts[record + 1])
        return list(map(slice, self.starts[own], self.starts[own] + self.sizes[own]))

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
