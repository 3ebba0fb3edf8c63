"""`dataset=huggingface`: texts or images with their labels, map-style or streaming."""

import itertools
import math
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset, default_collate

from evenstep.errors import UserError, nearest, require_at_least
from evenstep.refusals import refuse
from evenstep.rng import Keys
from evenstep.sources.advice import listed, setting
from evenstep.sources.decoding import as_shown, decode, unreadable
from evenstep.sources.digest import digest
from evenstep.sources.formats.label_cells import look_continuous
from evenstep.sources.images import image_tensor
from evenstep.sources.index import Index, cached
from evenstep.sources.record_keys import group_of_cell, keys_of
from evenstep.sources.text.hub import PLACE, Source, SplitNames, place_of
from evenstep.sources.text.text_tables import Quoting, TextOptions
from evenstep.sources.text.tokenizer import BYTES, encode, identity_of, load_tokenizer

IGNORED = -100  # the label that torch's cross-entropy leaves out
_PER_TOKEN = ("input_ids", "attention_mask", "labels", "token_type_ids", "position_ids")
_MOST_SPECIAL_TOKENS = 8


def huggingface(
    split: str,
    name: str | None = None,
    root: str | None = None,
    subset: str | None = None,
    splits: SplitNames | None = None,
    streaming: bool = False,
    text_column: str | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    classes: list[str] | None = None,
    tokenizer: str | None = None,
    max_length: int | None = None,
    split_column: str | bool | None = None,
    group_column: str | None = None,
    header: list[str] | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    quoting: Quoting | None = None,
    pair_column: str | None = None,
    target_column: str | None = None,
) -> Any:
    """One split. An item is `(image, label)`, or a dict of a text's `input_ids` and its `label`.

    Args:
        split: `train`, `val` or `test`.
        name: The dataset's name on the Hub.
        root: In place of `name`: a Parquet, JSON Lines or CSV file, or a folder of them.
        subset: The Hub dataset's configuration.
        splits: Each split's name on the Hub, or its files' pattern. None goes by the names.
        streaming: Whether to read it as an iterable, without a download.
        text_column: The column of texts.
        image_column: In place of `text_column`: the column of images, or of their paths.
        label_column: The column of classes, if there is one.
        classes: Their names, in order. None takes the column's, or else its sorted values.
        tokenizer: For texts: a Hub name, a folder, or `bytes`.
        max_length: Texts are cut to this many tokens. None refuses one that the model cannot take.
        split_column: The column of each row's split. None is `split`, and False reads none.
        group_column: The column of each row's group, such as an author. A holdout keeps it whole.
        header: The headings of a CSV or TSV file that has no header row.
        delimiter: One character, or `tab`. None is a tab in a `.tsv` file, and else a comma.
        encoding: Of text files. None is UTF-8.
        quoting: `csv` or `none`. None is `none` where tabs separate the cells, and else `csv`.
        pair_column: A second text, which the tokenizer joins to the first, as for entailment.
        target_column: The text to generate from the first. Its tokens are the item's `labels`.
    """
    if (text_column is None) == (image_column is None):
        raise UserError("set one of dataset.text_column and dataset.image_column.")
    if text_column is not None and tokenizer is None:
        raise UserError(
            "dataset.text_column needs dataset.tokenizer: a Hub name, a folder or bytes."
        )
    if (pair_column or target_column) and (text_column is None or tokenizer == BYTES):
        raise UserError(
            "dataset.pair_column and dataset.target_column need dataset.text_column, and a "
            "dataset.tokenizer other than bytes."
        )
    if max_length is not None:
        require_at_least("dataset.max_length", max_length, 1)
    keys = {"text_column": text_column, "image_column": image_column, "label_column": label_column}
    keys |= {
        "group_column": group_column,
        "pair_column": pair_column,
        "target_column": target_column,
    }
    columns = {key: column for key, column in keys.items() if column is not None}
    options = TextOptions(header, delimiter, encoding, quoting=quoting)
    source = Source(name, root, subset, splits, columns, split_column, options)
    rows, notes = source.open(split, streaming)
    if rows is None or (split == "test" and _has_no_labels(rows, label_column)):
        return None
    if image_column is not None and split == "train":
        notes.append(
            "Its images are uint8 RGB, which an augment such as imagenet or normalize scales."
        )
    numbers = None
    if label_column is not None:
        names = getattr((rows.features or {}).get(label_column), "names", None)
        classes = list(map(str, classes or names or ())) or _sorted_labels(
            rows if split == "train" else source.open("train", streaming)[0], label_column
        )
        numbers = _class_numbers(classes, names)
    folder = None if root is None else Path(root).expanduser().absolute()
    folder = folder.parent if folder and folder.is_file() else folder
    reader = _Reader(
        text=text_column,
        pair=pair_column,
        target=target_column,
        image=image_column,
        label=label_column,
        classes=classes,
        numbers=numbers or {},
        tokenizer=tokenizer and load_tokenizer(tokenizer),
        max_length=max_length,
        folder=folder,
    )
    if streaming:
        return _Stream(rows, reader, notes, source.content_id(split))
    table = _Table(rows, reader, notes, source.identity(split))
    if group_column is not None and split == "train":
        cells = enumerate(rows[group_column][:])
        groups = [group_of_cell(cell, "" if cell else table.place(n)) for n, cell in cells]
        table.groups = np.array(groups, np.uint64)
    return table


def pad(items: list[Any]) -> Any:
    """Collates `items`. Texts are padded on the right, and get an `attention_mask`.

    Whatever else has a value for each token is padded too: `labels` with -100, the rest with 0.
    An item may also hold several texts by name, each of which is padded by itself.
    """
    if isinstance(items[0], Mapping) and all(map(_is_text, items[0].values())):
        return {name: pad([item[name] for item in items]) for name in items[0]}
    if not _is_text(items[0]):
        return default_collate(items)
    items = [{"attention_mask": [1] * len(item["input_ids"]), **item} for item in items]
    batch = {}
    for name in dict.fromkeys(["input_ids", *items[0]]):
        values = [item[name] for item in items]
        shapes = [np.shape(each)[:1] if not isinstance(each, str) else () for each in values]
        is_per_token = shapes == [(len(item["input_ids"]),) for item in items]
        if name in _PER_TOKEN and all(shapes):
            sequences = [torch.as_tensor(each) for each in values]
            is_whole = name == "input_ids" or not sequences[0].is_floating_point()
            sequences = [each.long() if is_whole else each for each in sequences]
            batch[name] = pad_sequence(sequences, True, IGNORED if name == "labels" else 0)
        elif is_per_token and len(set(shapes)) > 1:
            batch[name] = pad_sequence([torch.as_tensor(each) for each in values], True)
        else:
            batch[name] = default_collate(values)
    return batch


def _is_text(item: Any) -> bool:
    return isinstance(item, Mapping) and "input_ids" in item


@dataclass(frozen=True, kw_only=True)
class _Reader:
    text: str | None
    pair: str | None
    target: str | None
    image: str | None
    label: str | None
    classes: list[str] | None
    numbers: dict[Any, int]  # of the classes, by what the column holds
    tokenizer: Any
    max_length: int | None
    folder: Path | None

    def item(self, row: dict[str, Any], number: int | None = None) -> Any:
        place = place_of(row, number)
        label = {} if self.label is None else {"label": self.number(row[self.label], place)}
        if self.image is not None:
            return self._image(row[self.image], place), label.get("label", IGNORED)
        block = {column: [row[column]] for column in self.text_columns.values()}
        return self.tokenized(block, lambda _: place)[0] | label

    @property
    def text_columns(self) -> dict[str, str]:
        keys = {"text_column": self.text, "pair_column": self.pair, "target_column": self.target}
        return {key: column for key, column in keys.items() if column is not None}

    @property
    def longest(self) -> float:
        """The most tokens that the tokenizer's model takes."""
        return getattr(self.tokenizer, "model_max_length", math.inf)

    def tokenized(self, block: dict[str, Any], place: Callable[[int], str]) -> list[dict[str, Any]]:
        """An item, without its label, for each row of the block."""
        for key, column in self.text_columns.items():
            for number, text in enumerate(block[column]):
                if not (isinstance(text, str) and text.strip()):
                    raise UserError(
                        f"{place(number)} has {text!r} in dataset.{key}={column}, and needs "
                        "a text. Give it one, or remove the row."
                    )
        texts, tokenizer = block[str(self.text)], self.tokenizer
        cut: dict[str, Any] = {"truncation": True, "max_length": self.max_length}
        cut = cut if self.max_length is not None else {}
        if self.pair is None:
            columns = {"input_ids": encode(tokenizer, texts, **cut)}
        else:
            columns = dict(
                tokenizer(
                    texts, block[self.pair], return_attention_mask=False, verbose=False, **cut
                )
            )
        if self.target is not None:
            columns["labels"] = tokenizer(text_target=block[self.target], verbose=False, **cut)[
                "input_ids"
            ]
        items = [
            {name: rows[number][: self.max_length] for name, rows in columns.items()}
            for number in range(len(texts))
        ]
        for number, item in enumerate(items if self.max_length is None else ()):
            if (length := max(map(len, item.values()))) > self.longest:
                raise UserError(
                    f"{place(number)} has a text of {length:,} tokens, and the model takes "
                    f"{self.longest:,}.\nTo cut such texts, set dataset.max_length={self.longest}"
                )
        return items

    def number(self, label: Any, place: str) -> int:
        if (found := self.numbers.get(label, self.numbers.get(str(label)))) is None:
            raise UserError(
                f"{place} has {label!r} in dataset.label_column={self.label}, which is not a "
                f"class of the training set.\n{nearest(str(label), self.classes or ())}"
            )
        return found

    def path_of(self, value: Any) -> Path | None:
        value = value.get("bytes") or value["path"] if isinstance(value, dict) else value
        return Path(self.folder or "", value) if isinstance(value, str) and value else None

    def stored(self, value: Any, place: str) -> Any:
        """An image's bytes, unless the dataset has decoded it."""
        if (path := self.path_of(value)) is not None:
            try:
                return path.read_bytes()
            except OSError as error:
                raise unreadable(str(path), error.strerror) from error
        if not (value := value["bytes"] if isinstance(value, dict) else value):
            raise UserError(f"{place} has nothing in dataset.image_column={self.image}.")
        return value

    def _image(self, value: Any, place: str) -> torch.Tensor:
        value, name = self.stored(value, place), f"the image of {place}"
        return image_tensor(
            decode(value, name) if isinstance(value, bytes) else as_shown(value, name)
        )


class _Table:
    groups: Keys | None = None

    def __init__(self, rows: Any, reader: _Reader, notes: list[str], identity: str | None) -> None:
        import datasets

        if reader.image is not None and isinstance(rows.features[reader.image], datasets.Image):
            rows = rows.cast_column(reader.image, datasets.Image(decode=False))
        self.rows, self.reader, self.plan_notes, self.classes = rows, reader, notes, reader.classes
        self._identity = identity
        self.targets = None
        if reader.label is not None:
            labels = enumerate(rows[reader.label][:])
            known = reader.numbers
            self.targets = np.array(
                [known[x] if x in known else reader.number(x, self.place(n)) for n, x in labels]
            )
        if reader.text is not None:
            self._check_lengths()

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, record: int) -> Any:
        return self.reader.item(self.rows[int(record)], int(record))

    def place(self, record: int) -> str:
        has_places = PLACE in self.rows.column_names
        return self.rows[PLACE][record] if has_places else f"row {record}"

    def text_of(self, record: int) -> dict[str, str]:
        columns, place = list(self.reader.text_columns.values()), self.place(record)
        names = [place] if len(columns) == 1 else [f"{place}, {column}" for column in columns]
        return dict(zip(names, map(self.rows[record].get, columns), strict=True))

    @cached_property
    def lengths(self) -> np.ndarray | None:
        if self.reader.text is None:
            return None
        return np.array(
            [
                len(item["input_ids"]) + len(item.get("labels", ()))
                for item in self._items(range(len(self)))
            ]
        )

    @cached_property
    def content_keys(self) -> Keys:
        """A hash of each record's text or image."""
        reader = self.reader
        paths: list[str] = []

        def content(number: int, value: Any) -> str | bytes:
            if reader.image is None:
                return str(value)
            paths.extend(map(str, filter(None, [reader.path_of(value)])))
            with suppress(UserError):  # training names such a record if it reaches it
                return reader.stored(value, "")
            return str(number)

        def build() -> tuple[Index, list[str]]:
            columns = [reader.image] if reader.image else [reader.text, reader.pair]
            rows = self._cells(list(filter(None, columns)))
            values = (cells if reader.pair else cells[0] for cells in rows)
            return {"keys": keys_of(itertools.starmap(content, enumerate(values)))}, paths

        return (build()[0] if self._identity is None else cached("rows", self._identity, build))[
            "keys"
        ]

    def _cells(self, columns: list[str]) -> Iterator[tuple[Any, ...]]:
        for block in self.rows.select_columns(list(dict.fromkeys(columns))).iter(1024):
            yield from zip(*map(block.get, columns), strict=True)

    def _items(self, records: Sequence[int]) -> Iterator[dict[str, Any]]:
        for start in range(0, len(records), 1024):
            block = list(records[start : start + 1024])
            yield from self.reader.tokenized(self.rows[block], partial(self._place_among, block))

    def _place_among(self, records: list[int], number: int) -> str:
        return self.place(records[number])

    def _check_lengths(self) -> None:
        reader, sampled = self.reader, range(0, len(self), len(self) // 2048 + 1)
        columns = list(reader.text_columns.values())
        sample, *others = (self.rows.select(sampled)[column][:] for column in columns)
        self.content_id = digest([sample, identity_of(reader.tokenizer), *others])
        # A token has at least one byte, so only long texts can be too long.
        limit = reader.longest - _MOST_SPECIAL_TOKENS if reader.max_length is None else math.inf
        rows = enumerate(self._cells(columns))
        for _ in self._items([n for n, texts in rows if not _are_texts_within(texts, limit)]):
            pass
        if reader.max_length is not None and sample:
            cut = sum(reader.max_length in map(len, item.values()) for item in self._items(sampled))
            if cut:
                share = f"{cut / len(sample):.1%}"
                self.plan_notes.append(
                    f"About {share} of those texts are cut at dataset.max_length."
                )


@dataclass(eq=False)
class _Stream(IterableDataset[Any]):
    rows: Any
    reader: _Reader
    plan_notes: list[str]
    content_id: str | None

    def __iter__(self) -> Iterator[Any]:
        return map(self.reader.item, self.rows)

    @property
    def classes(self) -> list[str] | None:
        return self.reader.classes

    @property
    def num_shards(self) -> int:
        return self.rows.num_shards

    def shard(self, num_shards: int, index: int) -> "_Stream":
        return replace(self, rows=self.rows.shard(num_shards, index))

    def state_dict(self) -> dict[str, Any]:
        return self.rows.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows.load_state_dict(state)


def _are_texts_within(texts: tuple[Any, ...], most_bytes: float) -> bool:
    are_texts = all(isinstance(text, str) and text.strip() for text in texts)
    return are_texts and sum(len(text.encode()) for text in texts) <= most_bytes


def _has_no_labels(rows: Any, column: str | None) -> bool:
    """The Hub marks a hidden label with -1."""
    if column is None or isinstance(rows, IterableDataset):
        return False
    return set(rows[column][:]) <= {None, "", -1, "-1"}


def _class_numbers(classes: list[str], own: list[str] | None) -> dict[Any, int]:
    """`own` has the names of a `ClassLabel` column, which holds their numbers."""
    by_name = {name: number for number, name in enumerate(classes)}
    if own is None:
        return by_name
    if not by_name.keys() >= set(own):
        refuse(
            "classes",
            f"dataset.classes is {listed(classes, 6)}, but the column's classes are "
            f"{listed(own, 6)}.\nIt can only put them in another order, as in "
            f"{setting('dataset.classes', own[::-1][:12])}",
        )
        by_name = {name: number for number, name in enumerate(own)}
    return {None: IGNORED, -1: IGNORED} | {n: by_name[name] for n, name in enumerate(own)}


def _sorted_labels(rows: Any, column: str) -> list[str]:
    if isinstance(rows, IterableDataset):
        raise UserError(
            f"a stream's {column} column does not list its classes.\n"
            "Name them, as in 'dataset.classes=[negative,positive]'"
        )
    values = set(labels := rows[column][:])
    if values & {None, ""}:
        first = next(number for number, label in enumerate(labels) if label in (None, ""))
        raise UserError(
            f"{place_of(rows[first], first)} has nothing in dataset.label_column={column}. "
            "Give it a label."
        )
    names = sorted(map(str, values))
    if any(isinstance(each, float) for each in values) or look_continuous(names, len(labels)):
        raise UserError(
            f"dataset.label_column={column} holds fractions or amounts, such as {names[0]}, and "
            "must hold classes.\nIf those are the classes, list them in dataset.classes."
        )
    spellings: dict[str, str] = {}
    for name in names:
        plain = unicodedata.normalize("NFKC", name).casefold().strip().rstrip(".")
        if (other := spellings.setdefault(plain, name)) != name:
            raise UserError(
                f"dataset.label_column={column} holds both {other!r} and {name!r}.\n"
                "Spell them alike or, if they are two classes, list all in dataset.classes."
            )
    return (
        sorted(names, key=int)
        if all(each.removeprefix("-").isdecimal() for each in names)
        else names
    )
