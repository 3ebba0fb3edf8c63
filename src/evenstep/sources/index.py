"""Indexes of files, as compact arrays that are cached until the files change."""

import hashlib
import os
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from evenstep.storage import replacing

FORMAT = 2

Index = dict[str, np.ndarray]

# A file that changes twice within one tick of its file system's clock looks unchanged.
_SETTLED_NANOSECONDS = 2 * 10**9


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


def cache_path(kind: str, identity: str) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "evenstep"
    digest = hashlib.sha256(os.fsencode(identity)).hexdigest()[:24]
    return Path(os.environ.get("EVENSTEP_CACHE") or home) / f"{kind}-{digest}"


def stamps(paths: Iterable[str]) -> np.ndarray:
    """The modification time and the size of each file or folder."""

    def stamp(path: str) -> tuple[int, int]:
        try:
            status = os.stat(path)  # noqa: PTH116 (a Path for each of a million files is slow)
        except OSError:
            return -1, -1
        return max(status.st_mtime_ns, status.st_ctime_ns), status.st_size

    return np.fromiter(map(stamp, paths), np.dtype((np.int64, 2)))


def cached(kind: str, identity: str, build: Callable[[], tuple[Index, Iterable[str]]]) -> Index:
    """Loads an index from the cache, or calls `build` for it and the paths that it depends on."""
    path = cache_path(f"{kind}-v{FORMAT}", identity).with_suffix(".npz")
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
