"""A dataset of labelled images that are decoded on demand, from files or tar members."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset

from evenstep.errors import UserError, nearest
from evenstep.sources.arrays import unit_range
from evenstep.sources.decoding import Unreadable, decode, unreadable
from evenstep.sources.images import image_tensor
from evenstep.sources.index import Index, Texts, cached, stamps
from evenstep.sources.jpeg import Undecoded, plain_jpeg_size
from evenstep.sources.remote import Piece, RemoteReader
from evenstep.stores.url import is_url

Target = int | torch.Tensor


def labels_as_targets(index: Index, classes: Sequence[str], where: object) -> np.ndarray:
    """Maps an index's labels to indices into `classes`, so that all splits number them alike."""
    numbers = {name: number for number, name in enumerate(classes)}
    names = list(Texts(index["label_names"]))
    for used in np.unique(index["labels"]):
        if names[used] not in numbers:
            raise UserError(
                f"{where} has the class {names[used]}, which the training set does not.\n"
                + nearest(names[used], classes)
            )
    return np.array([numbers.get(name, -1) for name in names], np.int64)[index["labels"]]


class ImageFiles(Dataset[tuple[torch.Tensor, Target]]):
    """Items are (RGB floats from 0 to 1 with channels first, target).

    A target is a class's number or, if `targets` holds floats, a tensor.
    """

    def __init__(
        self, root: Path, names: Texts, targets: np.ndarray, classes: Sequence[str] | None
    ) -> None:
        self.root, self.names, self.targets = root, names, targets
        self.classes = None if classes is None else list(classes)
        self.rows = np.arange(len(names))  # each record's row in the index; some may be unused
        self.weights: np.ndarray | None = None
        self.groups: np.ndarray | None = None
        self.plan_notes: list[str] = []
        self.remote = RemoteReader() if is_url(root) else None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, record: int) -> tuple[torch.Tensor, Target]:
        image, label = self.unscaled(record)
        return unit_range(image), label

    def unscaled(self, record: int) -> tuple[torch.Tensor, Target]:
        """The item with its image still uint8, for an augmentation that scales it itself."""
        image = decode(self.encoded(record), self.name_of(record))
        return image_tensor(image), self._target(record)

    def undecoded(self, record: int) -> tuple[Undecoded | torch.Tensor, Target]:
        """As `unscaled`, but a plain JPEG is left for the augmentation to decode."""
        content, name = self.encoded(record), self.name_of(record)
        size = plain_jpeg_size(content)
        image = Undecoded(content, name, size) if size else image_tensor(decode(content, name))
        return image, self._target(record)

    def _target(self, record: int) -> Target:
        target = self.targets[record]
        return int(target) if self.targets.dtype.kind != "f" else torch.tensor(target)

    def name_of(self, record: int) -> str:
        return os.path.join(self.root, self.names[self.rows[record]])  # noqa: PTH118 (faster)

    def encoded(self, record: int) -> bytes:
        try:
            if self.remote is not None:
                return self.remote.read(self._piece(record))
            return self._read(record)
        except OSError as error:
            raise unreadable(self.name_of(record), error.strerror) from error

    def read_ahead(self, records: Iterable[int]) -> None:
        """Starts to fetch records that are in an object store."""
        if self.remote is not None:
            self.remote.read_ahead(map(self._piece, records))

    def cache_on_disk(self, gigabytes: float | None) -> None:
        if self.remote is not None and gigabytes is not None:
            version = hashlib.sha256(stamps(self.files()).tobytes()).hexdigest()
            self.remote = RemoteReader(gigabytes, f"{self.root} {version}")

    def files(self) -> Iterator[str]:
        """The files that the records are read from. A change to one invalidates the caches."""
        return map(self.name_of, range(len(self)))

    def stored_name(self, record: int) -> str:
        """Its name without the root, which stays the same when the dataset is moved."""
        return self.names[self.rows[record]]

    @cached_property
    def sizes(self) -> np.ndarray:
        """In bytes. That of a missing file is -1."""
        return stamps(self.files())[:, 1]

    def ending(self, record: int, count: int) -> bytes:
        """The last bytes of `encoded`."""
        name, start, _ = self._piece(record)
        size = int(self.sizes[record])
        start, count = start + max(size - count, 0), min(count, size)
        if self.remote is not None:
            return self.remote.read((name, start, count))
        with Path(name).open("rb", buffering=0) as file:
            return os.pread(file.fileno(), count, start)

    def identity(self) -> str:
        """A cache key for this list of records."""
        digest = hashlib.sha256(self.names.packed.tobytes() + self.rows.tobytes()).hexdigest()
        return f"{self.root} {digest}"

    def keep(self, records: np.ndarray) -> None:
        vars(self).pop("sizes", None)
        self.rows, self.targets = self.rows[records], self.targets[records]
        self.weights = None if self.weights is None else self.weights[records]
        self.groups = None if self.groups is None else self.groups[records]

    def skip_unreadable(self) -> None:
        """Decodes everything once and leaves out what fails, so every rank has the same list."""

        def build() -> tuple[Index, Iterator[str]]:
            with ThreadPoolExecutor() as pool:
                blocks = np.array_split(np.arange(len(self)), len(self) // 64 + 1)
                readable = np.concatenate(list(pool.map(self._readable, blocks)))
            return {"readable": readable}, self.files()

        readable = cached("readable", self.identity(), build)["readable"]
        if len(skipped := np.flatnonzero(~readable)):
            first = self.name_of(skipped[0])
            self.plan_notes.append(
                f"Skipped {len(skipped):,} unreadable record(s), such as {first}."
            )
            self.keep(readable)

    def _readable(self, records: np.ndarray) -> np.ndarray:
        readable = np.ones(len(records), bool)
        self.read_ahead(records)
        for number, record in enumerate(records):
            try:
                decode(self.encoded(record), self.name_of(record))
            except Unreadable:
                readable[number] = False
        return readable

    def _piece(self, record: int) -> Piece:
        return self.name_of(record), 0, None

    def _read(self, record: int) -> bytes:
        with open(self.name_of(record), "rb", buffering=0) as file:  # noqa: PTH123 (faster)
            return file.read()
