"""`dataset=tokens`: finds a split's documents, and has them tokenized and laid out in rows."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal

from evenstep.errors import UserError, require_at_least, require_at_most
from evenstep.sources.advice import listed
from evenstep.sources.digest import digest
from evenstep.sources.remote import RemoteReader
from evenstep.sources.roots import existing_root
from evenstep.sources.text.hub import PLACE, Source, SplitNames
from evenstep.sources.text.text_tables import Quoting, TextOptions, text_blocks
from evenstep.sources.text.token_cache import Read, TokenCache, token_cache
from evenstep.sources.text.token_rows import PackedRows, TokenRows
from evenstep.sources.text.token_writer import Document
from evenstep.sources.text.tokenizer import has_identity, identity_of, load_tokenizer
from evenstep.stores.url import is_url

_ROWS_AT_ONCE = 100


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
    too_long: Literal["refuse", "split", "truncate", "skip"] = "refuse",
    cache_gb: float | None = None,
    split_column: str | bool | None = None,
    group_column: str | None = None,
    header: list[str] | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    quoting: Quoting | None = None,
) -> TokenRows | None:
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
        too_long: What `documents` does with one that is longer than a row. `split` goes on
            with it in the next rows.
        cache_gb: For token files in an object store: keep up to so many GB of it on this disk.
        split_column: The column of each row's split. None is `split`, and False reads none.
        group_column: The column of each row's group, such as an author. A holdout keeps it whole.
        header: The headings of a CSV or TSV file that has no header row.
        delimiter: One character, or `tab`. None is a tab in a `.tsv` file, and else a comma.
        encoding: Of text files. None is UTF-8.
        quoting: `csv` or `none`. None is `none` where tabs separate the cells, and else `csv`.
    """
    require_at_least("dataset.context", context, 2)
    require_at_most("dataset.context", context, 2**22)
    if prompt_column is not None and packing != "documents":
        raise UserError("dataset.prompt_column needs dataset.packing=documents.")
    keys = {
        "text_column": text_column,
        "prompt_column": prompt_column,
        "group_column": group_column,
    }
    columns = {key: column for key, column in keys.items() if column}
    own = load_tokenizer(tokenizer)
    rows_of = partial(_rows, split, context, packing, too_long, cache_gb, tokenizer)
    if documents is None and root is not None and name is None:
        top = existing_root(root, "tokens")
        if (top / "train" / "cache.json").is_file():
            if not (top / split / "cache.json").is_file():
                return None
            if not has_identity(own, (cache := TokenCache(top / split)).facts["tokenizer"]):
                raise UserError(
                    f"{top / split} was made with another tokenizer than {tokenizer}.\n"
                    "Set dataset.tokenizer to that one."
                )
            return rows_of(cache, [f"dataset.{split} is read from the tokens in {top / split}."])
    if documents is not None:

        def listed_documents() -> tuple[int, Read]:
            return len(documents), lambda span: (
                Document(f"row {n}", {"text_column": documents[n]}) for n in span
            )

        identity = json.dumps([digest(list(documents)), "documents", identity_of(own)])
        return rows_of(token_cache(identity, own, listed_documents), [])
    options = TextOptions(header, delimiter, encoding, quoting=quoting)
    source = Source(name, root, subset, splits, columns, split_column, options)
    if (tokenized := _cache_of(source, split, own)) is None:
        return None
    files = source.files(split) or source.files("train") if root is not None else []
    notes = [
        f"dataset.{split} is read from {listed(each.name for each in files) or name}.",
        f"The tokens of dataset.{split} are in {tokenized.folder}.",
    ]
    if split == "train":
        notes.append(f"A record is a row of {context:,} tokens, by dataset.tokenizer={tokenizer}.")
    return rows_of(tokenized, notes)


def _cache_of(source: Source, split: str, tokenizer: Any) -> TokenCache | None:
    """None if there is no such split. The cache says so too, which spares opening the files."""

    def opened() -> tuple[int, Read]:
        if (files := source.text_files(split)) is not None:
            return len(files), lambda span: (
                Document(str(files[n]), {"text_column": text_blocks(files[n], source.options)})
                for n in span
            )
        if (rows := source.open(split)[0]) is None:
            return 0, lambda _: ()
        return len(rows), partial(_documents_in, rows, source.columns)

    if (origin := source.identity(split)) is None:
        if (rows := source.open(split)[0]) is None:
            return None
        origin = f"{source} {split} {rows.cache_files}"
    cache = token_cache(json.dumps([origin, identity_of(tokenizer)]), tokenizer, opened)
    has_rows = cache.facts["documents"] or cache.facts["empty"]
    return cache if has_rows or split == "train" else None


def _documents_in(rows: Any, columns: dict[str, str], span: range) -> Iterator[Document]:
    wanted = {key: column for key, column in columns.items() if column in rows.features}
    for start in span[::_ROWS_AT_ONCE]:
        numbers = range(start, min(start + _ROWS_AT_ONCE, span.stop))
        block = rows[numbers.start : numbers.stop]
        for n, place in enumerate(block.get(PLACE) or [f"row {each}" for each in numbers]):
            yield Document(place, {key: block[column][n] for key, column in wanted.items()})


def _rows(
    split: str,
    context: int,
    packing: str,
    too_long: str,
    cache_gb: float | None,
    tokenizer: str,
    cache: TokenCache,
    notes: list[str],
) -> TokenRows:
    made = (
        TokenRows(cache, context) if packing == "stream" else PackedRows(cache, context, too_long)
    )
    made.tokenizer, made.vocabulary_size = tokenizer, len(load_tokenizer(tokenizer))
    if is_url(cache.folder):
        made.remote = RemoteReader(cache_gb, made.content_id)
    if empty := cache.facts["empty"]:
        notes.append(f"Left out {empty:,} empty document(s).")
    made.plan_notes = notes + made.plan_notes
    return made.checked(split)
