"""How a record is named to the user: in a table, under its picture, and as text."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

from evenstep.containers import map_leaves
from evenstep.sources.buckets import Buckets
from evenstep.sources.kinds import is_iterable, unwrapped
from evenstep.sources.labels import classes_of, targets_of
from evenstep.sources.parts import locate, name_of

# A sampler numbers the records that a holdout has left, and a file of predictions all of them.
HEADINGS = ["record", "label", "file", "before the holdout"]


def record_rows(dataset: Any, records: np.ndarray) -> list[list[Any]]:
    """An iterable's records have no numbers."""
    if is_iterable(dataset):
        return [["-", "", "", None] for _ in records]
    labels, subset = [""] * len(records), unwrapped(dataset)[1]
    if (targets := targets_of(dataset)) is not None:
        names = dict(enumerate(classes_of(dataset) or ()))
        labels = [names.get(label, str(label)) for label in targets[records].tolist()]
    return [
        [n, label, name_of(dataset, n) or "", None if subset is None else int(subset[n])]
        for n, label in zip(records.tolist(), labels, strict=True)
    ]


def caption(row: list[Any]) -> str:
    record, label, file, _ = row
    return "\n".join(filter(None, [f"{record}: {label}".rstrip(": "), PurePath(file).name]))


def texts_of(dataset: Any, record: int) -> list[tuple[str, str]]:
    """Sources and their texts, from the dataset's `text_of`, or else the strings in its item."""
    if is_iterable(dataset):
        return []
    if isinstance(dataset, Buckets):
        items = dataset.items_of(record).tolist()
        return [text for item in items for text in texts_of(dataset.dataset, item)]
    inner, number = locate(dataset, record)
    if hasattr(inner, "text_of"):
        text = inner.text_of(number)
        return list(text.items()) if isinstance(text, Mapping) else [("", text)]
    strings: list[str] = []
    map_leaves(inner[number], lambda each: isinstance(each, str), strings.append)
    return [("", each) for each in strings]
