"""`dataset=tokens`: finds a split's documents, and has them tokenized and laid out in rows."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

from evenstep.errors import UserError, require_at_least, require_at_most
from evenstep.sources.advice import listed
from evenstep.sources.digest import digest
from evenstep.sources.remote import RemoteReader
from evenstep.sources.roots import existing_root
from evenstep.sources.text.chat import Chat
from evenstep.sources.text.conversations import ConversationColumns, Row
from evenstep.sources.text.documents import Documents
from evenstep.sources.text.hub import Source, SplitNames, on_disk
from evenstep.sources.text.local_files import is_token_file, local_files
from evenstep.sources.text.text_tables import Quoting, TextOptions
from evenstep.sources.text.token_cache import Read, TokenCache, token_cache
from evenstep.sources.text.token_files import TokenFiles
from evenstep.sources.text.token_rows import PackedRows, TokenRows
from evenstep.sources.text.token_stream import TokenStream
from evenstep.sources.text.token_writer import Document, Marked
from evenstep.sources.text.tokenizer import has_identity, identity_of, load_tokenizer
from evenstep.stores.url import is_url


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
    prompt_column: str | list[str] | None = None,
    packing: Literal["stream", "documents"] = "stream",
    too_long: Literal["refuse", "split", "truncate", "skip"] = "refuse",
    cache_gb: float | None = None,
    split_column: str | bool | None = None,
    group_column: str | None = None,
    header: list[str] | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    quoting: Quoting | None = None,
    messages_column: str | None = None,
    dtype: Literal["uint8", "uint16", "int16", "uint32", "int32", "int64"] | None = None,
    streaming: bool = False,
) -> TokenRows | TokenStream | None:
    """One split, tokenized once. An item is a dict of `input_ids` and, if packed, of more.

    Args:
        tokenizer: A Hub name, a folder, `bytes`, or for token files `ids:SIZE`.
        context: The tokens in a row.
        split: `train`, `val` or `test`.
        name: The dataset's name on the Hub.
        root: In place of `name`: a file or a folder of Parquet, JSON Lines, CSV or text files.
            Or token files: `.bin`, `.npy`, or copies of caches, named `train`, `val` and `test`.
            It may be a URL.
        subset: The Hub dataset's configuration.
        splits: Each split's name on the Hub, or its files' pattern. None goes by the names.
        documents: In place of `name` and `root`: the texts themselves.
        text_column: The column of texts.
        prompt_column: A column that goes before the text, and is left out of the loss. Several
            are joined by an empty line.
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
        messages_column: A column of conversations, which the tokenizer's chat template renders.
            They are packed whole, and only the assistant's turns bear a loss. `auto` takes
            `prompt_column` and `text_column` as two turns if the first is set, and else finds
            OpenAI's, ShareGPT's or Alpaca's columns.
        dtype: Of token files with no header. None is uint16 if the vocabulary fits, else uint32.
        streaming: Whether to read texts as an iterable, with no download and no cache.
    """
    require_at_least("dataset.context", context, 2)
    require_at_most("dataset.context", context, 2**22)
    prompts = [prompt_column] if isinstance(prompt_column, str) else prompt_column or []
    if messages_column is not None:
        packing = "documents"
    elif prompts and packing != "documents":
        raise UserError("dataset.prompt_column needs dataset.packing=documents.")
    own = load_tokenizer(tokenizer)
    rows_of = partial(_rows, split, context, packing, too_long, cache_gb, tokenizer)
    if documents is not None:
        return rows_of(_cache_of_texts(documents, own), [])
    if root is not None and name is None:
        top = existing_root(root, "tokens")
        if (top / "train" / "cache.json").is_file():
            if (cache := _copy_of_a_cache(top / split, own, tokenizer)) is None:
                return None
            return rows_of(cache, [f"dataset.{split} is read from the tokens in {top / split}."])
        is_text = prompts or messages_column is not None
        if not is_text and all(map(is_token_file, local_files(root, "train", splits, True))):
            if not (paths := _token_files(root, split, splits)):
                return None
            files = TokenFiles(paths, len(own), dtype, own.eos_token_id, packing == "documents")
            names = listed(path.name for path in paths)
            return rows_of(files, [f"dataset.{split} is the {len(files):,} tokens of {names}."])

    is_chat = messages_column is not None
    columns = {} if is_chat else _text_columns(text_column, prompts)
    if group_column:
        columns["group_column"] = group_column
    options = TextOptions(header, delimiter, encoding, quoting=quoting)
    source = Source(name, root, subset, splits, columns, split_column, options, is_chat)
    texts = Documents(source, split, own)
    if messages_column is not None:
        chat = Chat(own, tokenizer)
        layout = ConversationColumns(messages_column, prompts, text_column)
        rules = f"{layout} {chat.identity}"
        texts = Documents(source, split, own, partial(_conversation, chat, layout), rules)
    notes = [f"dataset.{split} is read from {source.label(split)}."]
    if split == "train":
        notes.append(f"A record is a row of {context:,} tokens, by dataset.tokenizer={tokenizer}.")
    if streaming:
        if (stream := source.open(split, streaming=True)[0]) is None:
            return None
        content = source.content_id(split)
        content = content and digest([content, identity_of(own), texts.rules])
        is_packed = packing == "documents"
        return TokenStream(stream, texts, tokenizer, context, is_packed, too_long, content, notes)
    if (tokenized := texts.cache()) is None:
        return None
    notes.insert(1, f"The tokens of dataset.{split} are in {tokenized.folder}.")
    return rows_of(tokenized, notes)


def _text_columns(text: str, prompts: list[str]) -> dict[str, str]:
    keys = (f"prompt_column.{n}" if n else "prompt_column" for n in range(len(prompts)))
    return {"text_column": text, **dict(zip(keys, prompts, strict=True))}


def _conversation(chat: Chat, columns: ConversationColumns, row: Row) -> list[Marked]:
    return [chat.tokenize(columns.read(row), row.place)]


def _cache_of_texts(texts: Sequence[str], tokenizer: Any) -> TokenCache:
    def opened() -> tuple[int, Read]:
        return len(texts), lambda span: (
            Document(f"row {n}", {"text_column": texts[n]}) for n in span
        )

    identity = json.dumps([digest(list(texts)), "documents", identity_of(tokenizer)])
    return token_cache(identity, tokenizer, opened)


def _copy_of_a_cache(folder: Path, tokenizer: Any, name: str) -> TokenCache | None:
    if not (folder / "cache.json").is_file():
        return None
    if not has_identity(tokenizer, (cache := TokenCache(folder)).facts["tokenizer"]):
        raise UserError(
            f"{folder} was made with another tokenizer than {name}.\n"
            "Set dataset.tokenizer to that one."
        )
    return cache


def _token_files(root: str, split: str, splits: SplitNames | None) -> list[Path]:
    """Megatron's index stands for its `.bin`, which is found beside it."""
    named = local_files(root, split, splits, takes_tokens=True)
    paths = dict.fromkeys(p.with_suffix(".bin") if p.suffix == ".idx" else p for p in named)
    for path in paths:
        if is_url(path) and (path.parent / f"{path.stem}.idx").exists():
            raise UserError(f"{path} has an index, and cannot be read from a store. Download both.")
    return list(map(on_disk, paths))


def _rows(
    split: str,
    context: int,
    packing: str,
    too_long: str,
    cache_gb: float | None,
    tokenizer: str,
    cache: TokenCache | TokenFiles,
    notes: list[str],
) -> TokenRows:
    is_stream = packing == "stream" and cache.turns is None
    made = TokenRows(cache, context) if is_stream else PackedRows(cache, context, too_long)
    made.tokenizer, made.vocabulary_size = tokenizer, len(load_tokenizer(tokenizer))
    if isinstance(cache, TokenCache):
        if is_url(cache.folder):
            made.remote = RemoteReader(cache_gb, made.content_id)
        if empty := cache.facts["empty"]:
            notes.append(f"Left out {empty:,} empty document(s).")
    made.plan_notes = notes + made.plan_notes
    return made.checked(split)
