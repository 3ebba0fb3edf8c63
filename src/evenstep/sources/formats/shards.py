"""`dataset=shards`: WebDataset-style tar files, indexed once and then read at random."""

import hashlib
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import numpy as np
from tqdm import tqdm

from evenstep.errors import UserError
from evenstep.sources.advice import listed, setting
from evenstep.sources.formats.label_cells import in_natural_order, look_continuous
from evenstep.sources.formats.shard_files import find_shards
from evenstep.sources.formats.shard_records import Groups, MemberKeys, Pairing
from evenstep.sources.image_files import ImageFiles, labels_as_targets
from evenstep.sources.index import Index, Texts, cached, pack
from evenstep.sources.remote import REQUESTS, Piece
from evenstep.sources.split_names import SplitSources
from evenstep.stores.url import is_url

_MOST_NUMBERED_CLASSES = 100_000


class Shards(ImageFiles):
    """Images that are read from tar files. `extents` holds each one's tar, offset and size."""

    def __init__(self, root: Path, index: Index, targets: np.ndarray, classes: list[str]) -> None:
        super().__init__(root, Texts(index["names"]), targets, classes)
        self.tars, self.extents = list(Texts(index["tars"])), index["extents"]

    def name_of(self, record: int) -> str:
        row = self.rows[record]
        return f"{self.tars[self.extents[row, 0]]}/{self.names[row]}"

    def files(self) -> Iterator[str]:
        return iter(self.tars)

    def stored_name(self, record: int) -> str:
        tar = self.tars[self.extents[self.rows[record], 0]]
        return f"{tar.rpartition('/')[2]}/{super().stored_name(record)}"

    @cached_property
    def sizes(self) -> np.ndarray:
        return self.extents[self.rows, 2]

    def identity(self) -> str:
        # Shards may reuse member names, so the names alone do not identify the records.
        extents = hashlib.sha256(self.extents.tobytes()).hexdigest()
        return f"{super().identity()} {self.tars} {extents}"

    def _piece(self, record: int) -> Piece:
        tar, offset, size = self.extents[self.rows[record]].tolist()
        return self.tars[tar], offset, size

    def _read(self, record: int) -> bytes:
        tar, offset, size = self._piece(record)
        with Path(tar).open("rb", buffering=0) as file:
            file.seek(offset)
            return file.read(size)


def tar_shards(
    root: str | None,
    split: str = "train",
    classes: list[str] | None = None,
    skip_unreadable: bool = False,
    *,
    splits: SplitSources | None = None,
    image_member: str | list[str] | None = None,
    label_member: str | None = None,
    label_field: str | None = None,
    cache_gb: float | None = None,
) -> Shards | None:
    """One split of a dataset in WebDataset-style tar files, or None if that split has no shards.

    Args:
        root: A folder of uncompressed `.tar` files, one such file, or a pattern with braces or `*`.
            It may be a URL.
        split: `train`, `val` or `test`.
        classes: The class names in label order. None takes them from the training split.
        skip_unreadable: Leave out records that lack a label or an image, or cannot be decoded.
        splits: Each split's patterns or folders, relative to `root`. With None, a shard belongs
            to the split named in its folder or file name, and otherwise to `train`.
        image_member: How the name of a record's image ends, such as `rgb.png`; or several endings.
        label_member: How the name of its label ends. None is `cls`, `label`, `json` or `txt`.
        label_field: The label's field in a JSON member. None is `label`, `cls` or `class`.
        cache_gb: For a `root` in an object store: keep up to so many GB of it on this disk.
    """
    folder, tars, notes = find_shards(root, splits)
    if split not in tars:
        return None
    images = [image_member] if isinstance(image_member, str) else image_member or []
    label = label_member and label_member.lower().lstrip(".")
    keys = MemberKeys([each.lower().lstrip(".") for each in images], label, label_field)
    index = _index(tars[split], keys)
    if (problem := Texts(index["problem"])) and not (skip_unreadable and len(index["labels"])):
        raise UserError(problem[0])
    if classes is None:
        training = index if split == "train" else _index(tars["train"], keys)
        if not (label_member or label_field):
            _check_are_classes(training, tars["train"][0])
        classes = _classes(list(Texts(training["label_names"])))
    dataset = Shards(folder, index, labels_as_targets(index, classes, tars[split][0]), classes)
    dataset.plan_notes += Texts(index["skipped"])
    if split == "train":
        dataset.plan_notes += notes
    dataset.plan_notes += [f"In the {split} shards, {note}" for note in Texts(index["choices"])]
    dataset.cache_on_disk(cache_gb)
    if skip_unreadable:
        dataset.skip_unreadable()
    return dataset


def _check_are_classes(index: Index, where: Path) -> None:
    labels, records = list(Texts(index["label_names"])), len(index["labels"])
    kinds = list(Texts(index["label_kinds"]))
    are_words = not all(label.isdigit() for label in labels)
    is_enough = records >= 5 or (records > 1 and all(" " in label for label in labels))
    if look_continuous(labels, records):
        kind = "measurements"
    elif kinds == ["txt"] and are_words and is_enough and len(labels) >= 0.8 * records:
        kind = "captions"
    elif labels and all(re.fullmatch(r"\[.*,.*\]|\{.*\}", label) for label in labels):
        kind = "lists"
    else:
        return
    raise UserError(
        f"the .{kinds[0]} members of {where} look like {kind}, not classes: {len(labels):,} "
        f"different ones in {records:,} records, such as {labels[0][:60]!r}.\n"
        "Give each record a .cls member with its class or, if these are the classes, set "
        f"{setting('dataset.label_member', kinds[0])}."
    )


def _classes(labels: list[str]) -> list[str]:
    """The class names. Integer labels are used as class indices, even if some never occur."""
    if labels and all(re.fullmatch(r"0|[1-9][0-9]*", label) for label in labels):
        if (count := max(map(int, labels)) + 1) <= _MOST_NUMBERED_CLASSES:
            return [str(number) for number in range(count)]
    return in_natural_order(labels)


def _index(tars: list[Path], keys: MemberKeys) -> Index:
    def build() -> tuple[Index, list[str]]:
        names, extents, labels, pairing = [], [], [], Pairing(keys)
        numbers: dict[str, int] = {}
        for number, groups in enumerate(_listed_ahead(tars, pairing)):
            records = pairing.records(tars[number], groups)
            names.append(pack(image.name for image, _ in records))
            places = [(number, image.offset, image.size) for image, _ in records]
            extents.append(np.array(places, np.int64).reshape(-1, 3))
            labels += [numbers.setdefault(label, len(numbers)) for _, label in records]
        pairing.check_labels_are_of_one_kind()
        pairing.check_are_of_one_split()
        lacking = {"label": pairing.unlabelled, "image": pairing.imageless}
        index = {
            "tars": pack(map(str, tars)),
            "names": np.concatenate(names),
            "extents": np.concatenate(extents),
            "labels": np.array(labels, np.int64),
            "label_names": pack(numbers),
            "label_kinds": pack(dict.fromkeys(kind.split()[0] for kind in pairing.label_kinds)),
            "problem": pack(_problem(pairing, tars[0])),
            "choices": pack(_choices(pairing)),
            "skipped": pack(
                f"Skipped {len(found):,} record(s) with no {what}, such as {found[0]}."
                for what, found in lacking.items()
                if found
            ),
        }
        return index, list(map(str, tars))

    return cached("shards", repr((tars, keys)), build)


def _listed_ahead(tars: list[Path], pairing: Pairing) -> Iterator[Groups]:
    """Shards in a store are listed many at a time, since each waits for a request a record."""
    if not is_url(tars[0]):
        yield from map(pairing.groups, tars)
        return
    with ThreadPoolExecutor(2 * REQUESTS) as pool:
        groups = pool.map(pairing.groups, tars)
        yield from tqdm(groups, "Indexing", len(tars), unit=" shards", delay=1)


def _problem(pairing: Pairing, first: Path) -> list[str]:
    """Why the split cannot be read in full, if it cannot."""
    skip = " To leave them out, set dataset.skip_unreadable=true." if pairing.label_kinds else ""
    if found := pairing.unlabelled:
        advice = f"Add a .cls member of the same name. {pairing.label_advice}".strip()
        return [f"{found[0]} has no label ({len(found):,} such record(s)).\n{advice}{skip}"]
    if found := pairing.imageless:
        advice = "Store the images as JPEG or PNG."
        if readable := sorted(pairing.unknown_images):
            endings = [*pairing.image_kinds, *readable]
            advice = f"To read them, set {setting('dataset.image_member', endings)}."
        cause = f"is in a record with no known kind of image ({len(found):,} such record(s))"
        return [f"{found[0]} {cause}.\n{advice}{skip}"]
    if not pairing.label_kinds:
        held = listed(f".{field}" for field in pairing.left_out) or "none"
        return [
            f"{first} has no record with an image and a label. Its members: {held}.\n"
            "Name the image's ending with dataset.image_member, or pack images and .cls members."
        ]
    return []


def _choices(pairing: Pairing) -> list[str]:
    if not pairing.left_out and set(pairing.label_kinds) <= {"cls", "label", pairing.keys.label}:
        return []
    images = listed(f".{kind}" for kind in pairing.image_kinds)
    labels = listed(f".{kind}" for kind in pairing.label_kinds)
    others = listed(f"{count:,} .{field}" for field, count in pairing.left_out.most_common())
    left_out = f" Members left out: {others}." if others else ""
    return [f"the image is {images} and the label is {labels}.{left_out}"]
