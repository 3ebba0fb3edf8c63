"""64-bit keys that say which record is which, and which are copies of each other."""

import bisect
import hashlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset

from evenstep.errors import UserError
from evenstep.rng import Ints, Keys, derive
from evenstep.sources.arrays import ArrayDataset
from evenstep.sources.dataset import about
from evenstep.sources.decoding import Unreadable
from evenstep.sources.image_files import ImageFiles
from evenstep.sources.index import Index, cached
from evenstep.sources.kinds import unwrapped

_ENDING_BYTES = 256
_SAMPLED_VALUES = 256  # from the middle of an array's record
_BLOCK_BYTES = 2**24


class RecordKeys(NamedTuple):
    names: Keys  # a record keeps its name when others are added or removed
    contents: Keys  # equal for copies, and for a file that was renamed
    marks: Keys  # equal for as long as a record stays where it is
    are_indices: bool = False  # if so, they mean nothing once the data has changed

    @classmethod
    def of_contents(cls, contents: Keys) -> "RecordKeys":
        return cls(contents, contents, contents)

    def at(self, records: Ints | slice) -> "RecordKeys":
        return RecordKeys(
            self.names[records], self.contents[records], self.marks[records], self.are_indices
        )

    def traces(self, is_chosen: np.ndarray) -> Keys:
        """By which a fork knows these records again."""
        return np.union1d(self.marks[is_chosen], self.contents[is_chosen])

    def are_among(self, traces: Keys) -> np.ndarray:
        return np.isin(self.marks, traces) | np.isin(self.contents, traces)


def key_of(content: str | bytes) -> int:
    data = content.encode(errors="surrogatepass") if isinstance(content, str) else content
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def keys_of(contents: Iterable[str | bytes]) -> Keys:
    return np.fromiter(map(key_of, contents), np.uint64)


def group_of_cell(cell: object, place: str) -> int:
    if cell is None or not str(cell).strip():
        raise UserError(f"{place} has nothing in dataset.group_column. Give it a group.")
    return key_of(str(cell).strip())


def groups_of(dataset: Any) -> Keys | None:
    """From the dataset's `groups`. A part that has none has a group for each record."""
    whole, subset = unwrapped(dataset)
    if (groups := about(whole).groups) is not None:
        keys = _group_keys(groups, whole)
    elif isinstance(whole, ConcatDataset):
        parts = list(map(groups_of, whole.datasets))
        if all(each is None for each in parts):
            return None
        keys = derive(0, range(len(whole)))
        for own, end in zip(parts, whole.cumulative_sizes, strict=True):
            if own is not None:
                keys[end - len(own) : end] = own
    else:
        return None
    return keys if subset is None else keys[subset]


def record_keys(dataset: Any) -> RecordKeys:
    """A dataset of the user's own is not read: its records are known by their indices."""
    parts = list(dict.fromkeys(_image_files_in(dataset)))
    return _keys(dataset, 0, dict(zip(parts, _of_files(parts) if parts else [], strict=True)))


def _getter(dataset: Any) -> Any:
    return getattr(type(dataset), "__getitem__", None)


def _image_files_in(dataset: Any) -> Iterator[ImageFiles]:
    whole = unwrapped(dataset)[0]
    if _getter(whole) is ImageFiles.__getitem__:
        yield whole
    elif _getter(whole) is ConcatDataset.__getitem__:
        for part in whole.datasets:
            yield from _image_files_in(part)


def _keys(dataset: Any, salt: int, of_files: dict[ImageFiles, RecordKeys]) -> RecordKeys:
    whole, subset = unwrapped(dataset)
    if _getter(whole) is ConcatDataset.__getitem__:
        parts = [_keys(each, salt + n, of_files) for n, each in enumerate(whole.datasets)]
        names, contents, marks = (np.concatenate([each[n] for each in parts]) for n in range(3))
        keys = RecordKeys(names, contents, marks, any(each.are_indices for each in parts))
    elif _getter(whole) is ImageFiles.__getitem__:
        keys = of_files[whole]
    elif (own := about(whole).content_keys) is not None:
        keys = RecordKeys.of_contents(own)
    elif _getter(whole) is ArrayDataset.__getitem__:
        keys = RecordKeys.of_contents(_of_array(whole.x))
    else:
        indices = derive(salt, range(len(whole)))
        keys = RecordKeys(indices, indices, indices, are_indices=True)
    return keys if subset is None else keys.at(subset)


def _group_keys(groups: Any, dataset: Any) -> Keys:
    values = np.asarray(groups)
    if values.shape != (len(dataset),):
        raise UserError(
            f"{type(dataset).__name__} has {len(dataset):,} records, but its `groups` has the "
            f"shape {values.shape}.\nGive it one value for each record, or another name."
        )
    if values.dtype == np.uint64:  # a reader has made keys of them already
        return values
    names, codes = np.unique(values.astype(str), return_inverse=True)
    return keys_of(names.tolist())[codes]


def _repeated(keys: np.ndarray) -> Ints:
    _, codes, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return np.flatnonzero(counts[codes] > 1)


def _of_files(parts: list[ImageFiles]) -> list[RecordKeys]:
    """A file is known by its size and its end. It is read whole only if another has the same."""
    starts = [0, *itertools.accumulate(map(len, parts))]
    names = keys_of(os.fsencode(part.stored_name(n)) for part in parts for n in range(len(part)))
    sizes = np.concatenate([part.sizes for part in parts])
    marks = derive(names, sizes)

    def read(get: Callable[[ImageFiles, int], bytes], records: Ints) -> Keys:
        def key(record: int) -> int:
            at = bisect.bisect_right(starts, record) - 1
            with suppress(OSError, Unreadable):  # training names such a file if it reaches it
                return key_of(get(parts[at], record - starts[at]))
            return int(marks[record])

        with ThreadPoolExecutor(32) as pool:
            blocks = np.array_split(records, len(records) // 64 + 1)
            found = pool.map(lambda block: np.fromiter(map(key, block), np.uint64), blocks)
            return np.concatenate(list(found))

    def build() -> tuple[Index, Iterator[str]]:
        endings = read(lambda part, at: part.ending(at, _ENDING_BYTES), np.arange(len(sizes)))
        contents = derive(endings, sizes)
        alike = _repeated(contents)
        wholes = read(lambda part, at: part.encoded(at), alike)
        # True copies keep the short key, so that making one changes no file's key.
        kinds = np.unique(np.stack([contents[alike], wholes]), axis=1)[0]
        differs = np.isin(contents[alike], kinds[_repeated(kinds)])
        contents[alike[differs]] = wholes[differs]
        return {"contents": contents}, (path for part in parts for path in part.files())

    contents = cached("copies", " ".join(part.identity() for part in parts), build)["contents"]
    keys = RecordKeys(names, contents, marks)
    return [keys.at(slice(*span)) for span in itertools.pairwise(starts)]


def _of_array(x: np.ndarray) -> Keys:
    """A large record is read whole only if its middle is that of another."""
    middle = x
    while middle.ndim > 2 and middle[0].size > _SAMPLED_VALUES * 4:
        middle = middle[:, middle.shape[1] // 2]
    keys = _hashed_rows(middle, np.arange(len(x)))
    if middle is not x:
        alike = _repeated(keys)
        keys[alike] = _hashed_rows(x, alike)
    return keys


def _hashed_rows(x: np.ndarray, records: Ints) -> Keys:
    keys, size = np.empty(len(records), np.uint64), max(x[0].nbytes, 1)
    words = -(-size // 8)
    places, step = derive(0, range(words)), max(_BLOCK_BYTES // size, 1)
    for start in range(0, len(records), step):
        rows = np.ascontiguousarray(x[records[start : start + step]])
        padded = np.zeros((len(rows), words * 8), np.uint8)
        padded[:, : rows[0].nbytes] = rows.reshape(len(rows), -1).view(np.uint8)
        keys[start : start + step] = derive(places, padded.view("<u8")).sum(1, np.uint64)
    return keys
