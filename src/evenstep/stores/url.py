"""An object or a folder in a store, with the methods of `Path` that the dataset readers use."""

import io
import os
import posixpath
import re
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from evenstep.errors import UserError
from evenstep.storage import replacing
from evenstep.stores.client import request
from evenstep.stores.errors import StoreError

_SCHEMES = ("s3", "gs", "az")
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+]*://")
_PIECE = 8 * 2**20
_CHUNK, _SMALL, _RANGE, _RANGES_AT_ONCE = 2**16, 2**20, 16 * 2**20, 8  # of a download
_MOST_PARTS, _PARTS_AT_ONCE = 9000, 8  # of an upload. S3 takes 10,000 parts


def is_url(text: object) -> bool:
    return isinstance(text, Url) or (isinstance(text, str) and _URL.match(text) is not None)


def refuse_keys_in(key: str, text: str) -> None:
    is_ours = key.endswith(("checkpoint.remote", "RUN")) or text.partition("://")[0] in _SCHEMES
    if is_ours and re.search(r"://[^/]*:[^@]*@|\?\S*=", text):
        raise UserError(  # without the URL, which is the point
            f"{key} has a password or a query in its URL, which would be saved with the run.\n"
            "Put keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )


def check_url(key: str, text: str) -> "Url":
    refuse_keys_in(key, text)
    if not re.match(rf"({'|'.join(_SCHEMES)})://[\w.-]+(/|$)", text):
        raise UserError(f"{key}={text} is not a store's URL. Write it as s3://bucket/folder.")
    return Url.of(text)


class Stamp(NamedTuple):
    changed: int  # in nanoseconds, with the ETag's checksum in place of the fraction of a second
    size: int


@dataclass(frozen=True, order=True)
class Url:
    bucket: str  # with its scheme
    parts: tuple[str, ...]

    @classmethod
    def of(cls, text: str) -> "Url":
        scheme, _, rest = text.partition("://")
        bucket, _, key = rest.partition("/")
        return cls(f"{scheme}://{bucket}", ()) / key

    def __str__(self) -> str:
        return "/".join([self.bucket, *self.parts])

    __fspath__ = __repr__ = __str__

    def __truediv__(self, name: str | os.PathLike[str]) -> "Url":
        if is_url(text := os.fspath(name)):
            return Url.of(text)
        key = posixpath.normpath(f"/{self.key}/{text}")
        return Url(self.bucket, tuple(filter(None, key.split("/"))))

    @property
    def key(self) -> str:
        return "/".join(self.parts)

    @property
    def parent(self) -> "Url":
        return Url(self.bucket, self.parts[:-1])

    @property
    def name(self) -> str:
        return PurePosixPath(self.key).name

    @property
    def stem(self) -> str:
        return PurePosixPath(self.key).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.key).suffix

    def relative_to(self, folder: "Url") -> PurePosixPath:
        return PurePosixPath(self.key).relative_to(folder.key)

    def stamp(self) -> Stamp | None:
        """None if there is no such object."""
        try:
            with self._request() as store:
                return _stamp(store.head(self.key)) if self.parts else None
        except FileNotFoundError:
            return None

    def is_file(self) -> bool:
        return self.stamp() is not None

    def is_dir(self) -> bool:
        with self._request() as store:
            return next(iter(store.list(self.key or None, chunk_size=1)), None) is not None

    def exists(self) -> bool:
        return self.is_dir() or self.is_file()

    def files(self) -> dict["Url", Stamp]:
        """All the objects below this folder."""
        with self._request() as store:
            pages = store.list(self.key or None, chunk_size=1000)
            found = {self._at(each["path"]): _stamp(each) for page in pages for each in page}
        # Consoles and mounts make a folder as an empty object, which is listed without its slash.
        folders = {self, *(url.parent for url in found)}
        return {
            url: stamp
            for url, stamp in found.items()
            if stamp.size or (url.suffix and url not in folders)
        }

    def children(self) -> tuple[list["Url"], dict["Url", Stamp]]:
        """The folders and the objects right in this folder."""
        with self._request() as store:
            found = store.list_with_delimiter(self.key or None)
        files = {self._at(each["path"]): _stamp(each) for each in found["objects"]}
        files.pop(self, None)  # the empty object with which a console makes a folder
        return list(map(self._at, found["common_prefixes"])), files

    def iterdir(self) -> Iterator["Url"]:
        folders, files = self.children()
        return iter([*folders, *files])

    def glob(self, pattern: str) -> list["Url"]:
        first, _, rest = pattern.partition("/")
        if first == "**":
            names = rest.rpartition("/")[2] or "*"
            return [each for each in self.files() if fnmatchcase(each.name, names)]
        if rest and not re.search(r"[*?[]", first):
            return (self / first).glob(rest)
        folders, files = self.children()
        found = [e for e in (*folders, *(() if rest else files)) if fnmatchcase(e.name, first)]
        return [inner for each in found for inner in each.glob(rest)] if rest else found

    def read_bytes(self) -> bytes:
        with self._request() as store:
            return bytes(store.get(self.key).bytes())

    def read_range(self, start: int, size: int) -> bytes:
        with self._request() as store:
            return bytes(store.get_range(self.key, start=start, length=size)) if size else b""

    def open(self, mode: str = "rb") -> IO[bytes]:
        if (stamp := self.stamp()) is None:
            raise FileNotFoundError(2, "No such object", str(self))
        return _File(self, stamp.size)  # type: ignore[return-value]

    def download(self, path: Path) -> None:
        """A large object comes in ranges, side by side, which are all of one version of it."""
        with self._request() as store:
            found = store.head(self.key)
        size, starts = found["size"], range(0, found["size"], _RANGE)
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            if size <= _SMALL:
                file.write(self.read_bytes())
                return
            spans = (range(start, min(start + _RANGE, size)) for start in starts)
            with ThreadPoolExecutor(_RANGES_AT_ONCE) as pool:
                list(pool.map(partial(self._copy_range, file.name, found["e_tag"]), spans))

    def _copy_range(self, path: str, version: str | None, span: range) -> None:
        """After a break it goes on from where it was, for as long as it gets further."""
        with Path(path).open("r+b") as file:
            file.seek(span.start)
            while (start := file.tell()) < span.stop:
                options = {"range": (start, span.stop), "if_match": version}
                try:
                    with self._request() as store:
                        for piece in store.get(self.key, options=options).stream(_CHUNK):
                            file.write(piece)
                except StoreError:
                    if file.tell() == start:
                        raise

    def write(self, content: bytes | IO[bytes]) -> None:
        """Readers see the old object or the new one, and never a part."""
        size = len(content) if isinstance(content, bytes) else os.fstat(content.fileno()).st_size
        part = max(_PIECE, -(-size // _MOST_PARTS))
        with request(self.bucket, self, sends=min(size, part)) as store:
            store.put(self.key, content, chunk_size=part, max_concurrency=_PARTS_AT_ONCE)

    def unlink(self) -> None:
        with self._request() as store:
            store.delete(self.key)

    def _at(self, key: str) -> "Url":
        return Url(self.bucket, ()) / key

    def _request(self) -> AbstractContextManager[Any]:
        return request(self.bucket, self)


def _stamp(found: dict[str, Any]) -> Stamp:
    tag = zlib.crc32((found["e_tag"] or "").strip('"').encode()) % 10**9
    return Stamp(int(found["last_modified"].timestamp()) * 10**9 + tag, found["size"])


class _File(io.RawIOBase):
    """It reads further ahead while little is skipped. So a tar of photos is listed from its
    headers alone, and one of tiny images in a few large requests."""

    _LEAST, _SMALL_SKIP = 4096, 16384

    def __init__(self, url: Url, size: int) -> None:
        self.url, self.size = url, size
        self._at = self._start = 0
        self._held, self._ahead = b"", self._LEAST

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        before, self._at = self._at, offset + (0, self._at, self.size)[whence]
        if self._at - before > self._SMALL_SKIP:
            self._ahead = self._LEAST // 2
        return self._at

    def read(self, size: int = -1) -> bytes:
        stop = self.size if size < 0 else min(self._at + size, self.size)
        if stop <= self._at:
            return b""
        end = self._start + len(self._held)
        if not self._start <= self._at <= stop <= end:
            self._ahead = min(2 * self._ahead, _PIECE)
            length = min(max(stop - self._at, self._ahead), self.size - self._at)
            self._start, self._held = self._at, self.url.read_range(self._at, length)
        content = self._held[self._at - self._start : stop - self._start]
        self._at = stop
        return content
