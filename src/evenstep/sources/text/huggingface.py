"""`dataset=huggingface`: texts or images with their labels, map-style or streaming."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset, default_collate

from evenstep.errors import UserError, nearest, require_at_least
from evenstep.sources.decoding import as_shown, decode, unreadable
from evenstep.sources.digest import digest
from evenstep.sources.images import image_tensor
from evenstep.sources.text.hub import Source, SplitNames
from evenstep.sources.text.tokenizer import identity_of, load_tokenizer

IGNORED = -100  # the label that torch's cross-entropy leaves out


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
    max_length: int = 512,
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
        max_length: Texts are cut to this many tokens.
    """
    if (text_column is None) == (image_column is None):
        raise UserError("set one of dataset.text_column and dataset.image_column.")
    if text_column is not None and tokenizer is None:
        raise UserError(
            "dataset.text_column needs dataset.tokenizer: a Hub name, a folder or bytes."
        )
    require_at_least("dataset.max_length", max_length, 1)
    keys = {"text_column": text_column, "image_column": image_column, "label_column": label_column}
    source = Source(name, root, subset, splits, {k: v for k, v in keys.items() if v is not None})
    rows, notes = source.open(split, streaming)
    if rows is None:
        return None
    if image_column is not None and split == "train":
        notes.append(
            "Its images are uint8 RGB, which an augment such as imagenet or normalize scales."
        )
    is_numbered = False
    if label_column is not None:
        names = getattr((rows.features or {}).get(label_column), "names", None)
        is_numbered, classes = names is not None, classes or names
        classes = classes or _sorted_labels(
            rows if split == "train" else source.open("train", streaming)[0], label_column
        )
    folder = None if root is None else Path(root).expanduser().absolute()
    folder = folder.parent if folder and folder.is_file() else folder
    reader = _Reader(
        text_column, image_column, label_column, classes, is_numbered, tokenizer, max_length, folder
    )
    return _Stream(rows, reader, notes) if streaming else _Table(rows, reader, notes)


def pad(items: list[Any]) -> Any:
    """Collates `items`. Texts are padded on the right, and get an `attention_mask`."""
    if not (isinstance(items[0], dict) and "input_ids" in items[0]):
        return default_collate(items)
    tokens = [torch.as_tensor(item["input_ids"], dtype=torch.int64) for item in items]
    rest = [{k: v for k, v in item.items() if k != "input_ids"} for item in items]
    mask = pad_sequence([torch.ones_like(each) for each in tokens], True)
    return {
        "input_ids": pad_sequence(tokens, True),
        "attention_mask": mask,
        **default_collate(rest),
    }


@dataclass(frozen=True)
class _Reader:
    text: str | None
    image: str | None
    label: str | None
    classes: list[str] | None
    is_numbered: bool  # the column holds the classes' numbers, and not their names
    tokenizer: str | None
    max_length: int
    folder: Path | None

    def item(self, row: dict[str, Any]) -> Any:
        label = {} if self.label is None else {"label": self.number(row[self.label])}
        if self.image is not None:
            return self._image(row[self.image]), label.get("label", IGNORED)
        return {"input_ids": self.tokens([row[str(self.text)]])[0], **label}

    def tokens(self, texts: list[Any]) -> list[list[int]]:
        for text in texts:
            if not (isinstance(text, str) and text.strip()):
                raise UserError(
                    f"dataset.text_column={self.text} holds {text!r} in a row, and needs a text in "
                    "each.\nRemove such rows."
                )
        found = load_tokenizer(self.tokenizer)(texts, truncation=True, max_length=self.max_length)
        return [each[: self.max_length] for each in found["input_ids"]]

    def number(self, label: Any) -> int:
        if self.is_numbered:  # the Hub marks a hidden label with -1
            return IGNORED if label is None or label < 0 else label
        if (found := self._numbers.get(str(label))) is None:
            raise UserError(
                f"dataset.label_column={self.label} holds {label!r}, which is not a class of the "
                f"training set.\n{nearest(str(label), self._numbers)}"
            )
        return found

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.classes or ())}

    def _image(self, value: Any) -> torch.Tensor:
        value = value.get("bytes") or value["path"] if isinstance(value, dict) else value
        if isinstance(value, str):
            path = Path(self.folder or "", value)
            try:
                value = path.read_bytes()
            except OSError as error:
                raise unreadable(str(path), error.strerror) from error
        if value is None:
            raise UserError(
                f"dataset.image_column={self.image} is empty in a row. Remove such rows."
            )
        image = decode(value, "its image") if isinstance(value, bytes) else as_shown(value)
        return image_tensor(image)


class _Table:
    def __init__(self, rows: Any, reader: _Reader, notes: list[str]) -> None:
        self.rows, self.reader, self.plan_notes, self.classes = rows, reader, notes, reader.classes
        self.targets = None
        if reader.label is not None:
            self.targets = np.array([reader.number(each) for each in rows[reader.label][:]])
        if reader.text is not None:
            sample = rows.select(range(0, len(rows), len(rows) // 2048 + 1))[reader.text][:]
            self.content_id = digest([sample, identity_of(load_tokenizer(reader.tokenizer))])
            cut = (
                sum(len(each) == reader.max_length for each in reader.tokens(sample))
                if sample
                else 0
            )
            if cut:
                notes.append(
                    f"About {cut / len(sample):.1%} of those texts are cut at dataset.max_length."
                )

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, record: int) -> Any:
        return self.reader.item(self.rows[int(record)])

    @cached_property
    def lengths(self) -> np.ndarray | None:
        if (column := self.reader.text) is None:
            return None
        blocks = (self.reader.tokens(block[column]) for block in self.rows.iter(1024))
        return np.array([len(each) for block in blocks for each in block])


@dataclass(eq=False)
class _Stream(IterableDataset[Any]):
    rows: Any
    reader: _Reader
    plan_notes: list[str]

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


def _sorted_labels(rows: Any, column: str) -> list[str]:
    if isinstance(rows, IterableDataset):
        raise UserError(
            f"a stream's {column} column does not list its classes.\n"
            "Name them, as in 'dataset.classes=[negative,positive]'"
        )
    if (values := set(rows.unique(column))) & {None, ""}:
        raise UserError(f"dataset.label_column={column} is empty in some rows. Remove those.")
    if any(isinstance(each, float) for each in values):
        raise UserError(f"dataset.label_column={column} holds fractions, and must hold classes.")
    names = sorted(map(str, values))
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
