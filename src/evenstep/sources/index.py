"""Indexes of files, as compact arrays that are cached until the files change."""

import itertools
import os
import posixpath
import time
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import numpy as np

from evenstep.cache import cache_path
from evenstep.refusals import accepted
from evenstep.storage import replacing
from evenstep.stores.url import Url, is_url

FORMAT = 3

Index = dict[str, np.ndarray]

# A file that changes twice within one tick of its file system's clock looks unchanged.
_SETTLED_NANOSECONDS = 2 * 10**9
_FEW = 4  # objects, which are asked for one by one


class Texts:
    """Strings packed in one array. With a list, refcount writes would copy it into each worker."""

    def __init__(self, packed: np.ndarray) -> None:
        self.packed = packed
        self.ends = np.flatnonzero(packed == 0)

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, number: int) -> str:
        start = self.ends[number - 1] + 1 if number else 0
        return os.fsdecode(self.packed[start : self.ends[number]].tobytes())

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))


def pack(texts: Iterable[str]) -> np.ndarray:
    packed = bytearray()
    for text in texts:
        packed += os.fsencode(text) + b"\0"
    return np.frombuffer(packed, np.uint8)


def stamps(paths: Iterable[str]) -> np.ndarray:
    """The modification time and the size of each file or folder."""

    def stamp(path: str) -> tuple[int, int]:
        try:
            status = os.stat(path)  # noqa: PTH116 (a Path for each of a million files is slow)
        except OSError:
            return -1, -1
        return max(status.st_mtime_ns, status.st_ctime_ns), status.st_size

    paths = iter(paths)
    first = list(itertools.islice(paths, 1))
    is_remote = bool(first) and is_url(first[0])
    found = (
        _remote_stamps([*first, *paths]) if is_remote else map(stamp, itertools.chain(first, paths))
    )
    return np.fromiter(found, np.dtype((np.int64, 2)))


def _remote_stamps(paths: list[str]) -> list[tuple[int, int]]:
    """From one listing of the folder that holds them all. A folder's stamp is of its names."""
    urls = list(map(Url.of, paths))
    if len(urls) <= _FEW and all(own := [url.stamp() for url in urls]):
        return list(filter(None, own))
    top = Url(urls[0].bucket, ()) / posixpath.commonpath([url.parent.key for url in urls])
    files, names = top.files(), defaultdict[Url, int](int)
    for url in files:
        names[url.parent] ^= zlib.crc32(os.fsencode(url.name))
    return [files.get(url) or (names.get(url, -1), -1) for url in urls]


def cached(kind: str, identity: str, build: Callable[[], tuple[Index, Iterable[str]]]) -> Index:
    """Loads an index from the cache, or calls `build` for it and the paths that it depends on."""
    # What was let pass for one run must still be refused to another.
    path = cache_path(f"{kind}-v{FORMAT}", f"{identity} {accepted()}").with_suffix(".npz")
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        with np.load(path) as stored:
            if np.array_equal(stored["stamps"], stamps(Texts(stored["watched"]))):
                return {name: stored[name] for name in stored if name not in ("stamps", "watched")}
    started = time.time_ns()
    index, paths = build()
    watched = pack(paths)
    current = stamps(Texts(watched))
    if not len(current) or current[:, 0].max() < started - _SETTLED_NANOSECONDS:
        with suppress(OSError):  # if the cache is not writable, it is rebuilt next time
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                np.savez(file, stamps=current, watched=watched, **index)  # type: ignore[arg-type]
    return index
