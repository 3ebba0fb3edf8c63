"""Reads records from an object store: many requests at once, ahead of their use."""

import os
import sqlite3
import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from evenstep.cache import cache_path
from evenstep.errors import UserError
from evenstep.stores.url import Url

FORMAT = 1
REQUESTS = 32  # at once, in each process
_MOST_WAITING = 100_000

Piece = tuple[str, int, int | None]  # a URL, an offset and a size. None is the whole object


class RemoteReader:
    """With `cache_gb`, pieces are kept in a file of at most that size, which all ranks share.

    A full cache keeps what it has: every record is wanted equally often, so none is a better one
    to hold. `version` must change with the objects.
    """

    def __init__(self, cache_gb: float | None = None, version: str = "") -> None:
        if cache_gb is not None and not cache_gb > 0:
            raise UserError(f"dataset.cache_gb={cache_gb}, but it must be above 0 or null.")
        self.cache_gb, self.version = cache_gb, version
        self.path = cache_path(f"records-v{FORMAT}", version).with_suffix(".sqlite")
        self._pool = ThreadPoolExecutor(REQUESTS, "evenstep-fetch")
        self._waiting: dict[Piece, Future[bytes]] = {}
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteReader, (self.cache_gb, self.version)

    def read_ahead(self, pieces: Iterable[Piece]) -> None:
        if len(self._waiting) > _MOST_WAITING:  # of passes that were broken off
            self._waiting.clear()
        for piece in pieces:
            if piece not in self._waiting:
                self._waiting[piece] = self._pool.submit(self._fetch, piece)

    def read(self, piece: Piece) -> bytes:
        waiting = self._waiting.pop(piece, None)
        return self._fetch(piece) if waiting is None else waiting.result()

    def _fetch(self, piece: Piece) -> bytes:
        url, offset, size = piece
        key = os.fsencode(f"{offset} {size} {url}")
        for (content,) in self._ask_cache("SELECT content FROM pieces WHERE key = ?", key):
            return content
        own = Url.of(url)
        content = own.read_bytes() if size is None else own.read_range(offset, size)
        self._ask_cache("INSERT OR IGNORE INTO pieces VALUES (?, ?)", key, content)
        return content

    def _ask_cache(self, statement: str, *values: bytes) -> list[Any]:
        if self.cache_gb is not None:
            # A cache that is full, busy or damaged only costs a request.
            with self._lock, suppress(sqlite3.Error, OSError):
                if self._database is None:
                    self._database = self._open(self.cache_gb)
                return self._database.execute(statement, values).fetchall()
        return []

    def _open(self, gigabytes: float) -> sqlite3.Connection:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        database = sqlite3.connect(self.path, isolation_level=None, check_same_thread=False)
        database.executescript(
            f"PRAGMA page_size = 4096; PRAGMA max_page_count = {int(gigabytes * 1e9 / 4096) + 2};"
            "PRAGMA synchronous = OFF;"
            "CREATE TABLE IF NOT EXISTS pieces (key BLOB PRIMARY KEY, content BLOB);"
        )
        return database
