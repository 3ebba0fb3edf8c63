"""`dataset=shards`: WebDataset-style tar files, indexed once and then read at random."""

import json
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from evenstep.errors import UserError
from evenstep.sources.decoding import SUFFIXES, is_clutter
from evenstep.sources.formats.manifests import in_natural_order
from evenstep.sources.image_files import ImageFiles, existing_root, labels_as_targets, split_named
from evenstep.sources.index import Index, Texts, cached, pack

_LABEL_SUFFIXES = ("cls", "label", "json", "txt")  # in order of priority
_MOST_NUMBERED_CLASSES = 100_000


class Shards(ImageFiles):
    def __init__(self, root: Path, index: Index, targets: np.ndarray, classes: list[str]) -> None:
        super().__init__(root, Texts(index["names"]), targets, classes)
        self.tars, self.extents = list(Texts(index["tars"])), index["extents"]

    def name_of(self, record: int) -> str:
        row = self.rows[record]
        return f"{self.tars[self.extents[row, 0]]}/{self.names[row]}"

    def files(self) -> Iterator[str]:
        return iter(self.tars)

    def _read(self, record: int) -> bytes:
        tar, offset, size = self.extents[self.rows[record]].tolist()
        with Path(self.tars[tar]).open("rb", buffering=0) as file:
            file.seek(offset)
            return file.read(size)


def tar_shards(
    root: str | None,
    split: str = "train",
    classes: list[str] | None = None,
    skip_unreadable: bool = False,
) -> Shards | None:
    """One split of a dataset in WebDataset-style tar files, or None if that split has no shards.

    A shard belongs to the first split named in its folder or file name, and otherwise to `train`.

    Args:
        root: A folder of uncompressed `.tar` files, or one such file.
        split: `train`, `val` or `test`.
        classes: The class names in label order. None takes them from the training split.
        skip_unreadable: Leave out records that have no label or cannot be decoded.
    """
    folder = existing_root(root, "shards")
    tars = _find(folder)
    if split not in tars:
        return None
    index = _index(tars[split])
    unlabelled = Texts(index["unlabelled"])
    if len(unlabelled) and not skip_unreadable:
        raise UserError(
            f"{unlabelled[0]} has no label ({len(unlabelled):,} such record(s)).\n"
            "Add a .cls member of the same name, or leave them out: dataset.skip_unreadable=true."
        )
    if classes is None:
        classes = _classes(
            list(Texts((index if split == "train" else _index(tars["train"]))["label_names"]))
        )
    dataset = Shards(folder, index, labels_as_targets(index, classes, tars[split][0]), classes)
    if len(unlabelled):
        dataset.plan_notes.append(
            f"Skipped {len(unlabelled):,} record(s) with no label, such as {unlabelled[0]}."
        )
    if skip_unreadable:
        dataset.skip_unreadable()
    return dataset


def _find(root: Path) -> dict[str, list[Path]]:
    paths = [root] if root.is_file() else sorted([*root.glob("*"), *root.glob("*/*")])
    tars: dict[str, list[Path]] = {}
    for path in paths:
        inside = path.relative_to(root).parts
        if any(map(is_clutter, inside)):
            continue
        if re.search(r"\.(tgz|tar\.(gz|bz2|xz|zst))$", path.name.lower()):
            raise UserError(
                f"{path} is compressed, so its records cannot be read at random.\n"
                "Unpack it to a plain .tar. The images in it are compressed already."
            )
        if path.suffix.lower() == ".tar":
            words = re.findall(r"[A-Za-z]+", " ".join(inside))
            tars.setdefault(next(filter(None, map(split_named, words)), "train"), []).append(path)
    if "train" not in tars:
        raise UserError(f"dataset.root={root} has no .tar files to train on.")
    return tars


def _classes(labels: list[str]) -> list[str]:
    """The class names. Integer labels are used as class indices, even if some never occur."""
    if labels and all(re.fullmatch(r"0|[1-9][0-9]*", label) for label in labels):
        if (count := max(map(int, labels)) + 1) <= _MOST_NUMBERED_CLASSES:
            return [str(number) for number in range(count)]
    return in_natural_order(labels)


def _index(tars: list[Path]) -> Index:
    def build() -> tuple[Index, list[str]]:
        names, extents, labels, unlabelled = [], [], [], []
        numbers: dict[str, int] = {}
        for number, tar in enumerate(tars):
            records = _scan(tar)
            unlabelled += [f"{tar}/{image.name}" for image, label in records if label is None]
            kept = [(image, label) for image, label in records if label is not None]
            names.append(pack(image.name for image, _ in kept))
            places = [(number, image.offset_data, image.size) for image, _ in kept]
            extents.append(np.array(places, np.int64).reshape(-1, 3))
            labels += [numbers.setdefault(label, len(numbers)) for _, label in kept]
        index = {
            "tars": pack(map(str, tars)),
            "names": np.concatenate(names),
            "extents": np.concatenate(extents),
            "labels": np.array(labels, np.int64),
            "label_names": pack(numbers),
            "unlabelled": pack(unlabelled),
        }
        return index, list(map(str, tars))

    return cached("shards", repr(tars), build)


def _scan(path: Path) -> list[tuple[tarfile.TarInfo, str | None]]:
    """Each record's image and label, in the order of their names."""
    images: dict[str, tarfile.TarInfo] = {}
    labels: dict[str, tuple[int, str]] = {}
    try:
        with tarfile.open(path, "r:") as tar:
            for member in tar:
                parts = Path(member.name).parts
                if not member.isfile() or any(map(is_clutter, parts)):
                    continue
                stem, _, suffix = "/".join(parts).rpartition(".")
                if f".{suffix.lower()}" in SUFFIXES:
                    images[stem] = min(images.get(stem, member), member, key=lambda m: m.name)
                elif (suffix := suffix.lower()) in _LABEL_SUFFIXES:
                    content = tar.extractfile(member).read()  # type: ignore[union-attr]
                    if label := _label(suffix, content, f"{path}/{member.name}"):
                        ranked = _LABEL_SUFFIXES.index(suffix), label
                        labels[stem] = min(labels.get(stem, ranked), ranked)
            if path.stat().st_size < tar.offset + tarfile.BLOCKSIZE:
                raise tarfile.ReadError("it is cut short")
    except (OSError, tarfile.TarError) as error:
        raise UserError(f"{path} is not a whole tar file: {error}.") from error
    return _pair(images, {stem: label for stem, (_, label) in labels.items()})


def _pair(
    images: dict[str, tarfile.TarInfo], labels: dict[str, str]
) -> list[tuple[tarfile.TarInfo, str | None]]:
    """`a.1.jpg` goes with `a.1.cls`; failing that, as in WebDataset, with `a.cls`."""

    def key(stem: str) -> str:
        folder, slash, name = stem.rpartition("/")
        return folder + slash + name.partition(".")[0]

    spare = {key(stem): label for stem, label in labels.items() if stem not in images}
    records, taken = [], {stem for stem in images if stem in labels}
    for stem in sorted(images):
        if stem in labels:
            records.append((images[stem], labels[stem]))
        elif key(stem) not in taken:  # else it is a further field of a record, such as a mask
            records.append((images[stem], spare.get(key(stem))))  # type: ignore[arg-type]
            taken |= {key(stem)} & spare.keys()
    return records  # type: ignore[return-value]


def _label(suffix: str, content: bytes, name: str) -> str | None:
    try:
        text = content.decode("utf-8-sig").strip()
        if suffix != "json":
            return text
        fields = json.loads(text)
    except ValueError as error:
        raise UserError(f"{name} cannot be read as a label: {error}.") from error
    keys = ("label", "cls", "class") if isinstance(fields, dict) else ()
    return next((str(fields[key]) for key in keys if fields.get(key) is not None), None)
