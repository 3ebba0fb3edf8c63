"""Documents, tokenized once into a memory-mapped cache.

A cache is a folder. It is built in pieces, which an interruption keeps. `tokens.npy` has every
document's tokens in a row, each ending with the end-of-text token. `ends.npy` has where each
document ends, `prompts.npy` the length of its prompt, `groups.npy` a hash of its group if there are
groups, and `cache.json`, written last, the format. Any `places.jsonl` says where each came from.
A cache of conversations adds `turns.npy`, the places at which a loss starts and stops in turn. It
has no end-of-text tokens but its template's, and is of format 2, which earlier releases refuse.
A copy of the folder can be a dataset's root, on a disk or in an object store.
"""

import hashlib
import io
import itertools
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from evenstep.cache import cache_path
from evenstep.errors import UserError
from evenstep.sources.remote import Piece, RemoteReader
from evenstep.sources.text.token_writer import Document, TokenWriter
from evenstep.sources.text.tokenizer import identity_of
from evenstep.storage import read_json, replacing, write_json
from evenstep.stores.url import is_url

FORMAT, _WITH_TURNS = 1, 2
PIECE = 2000  # documents
FEW_DOCUMENTS = 10

Read = Callable[[range], Iterable[Document]]


@dataclass(frozen=True)
class TokenCache:
    folder: Path

    def array(self, name: str) -> np.ndarray:
        if is_url(self.folder):
            return np.load(io.BytesIO((self.folder / f"{name}.npy").read_bytes()))
        return np.asarray(np.load(self.folder / f"{name}.npy", mmap_mode="r"))

    @cached_property
    def turns(self) -> np.ndarray | None:
        return self.array("turns") if self.facts["format"] == _WITH_TURNS else None

    @property
    def groups(self) -> np.ndarray | None:
        return self.array("groups") if (self.folder / "groups.npy").exists() else None

    @property
    def is_one_stretch(self) -> bool:
        """A few long texts, such as one book, cannot be dealt out whole."""
        return self.facts["documents"] < FEW_DOCUMENTS and self.groups is None

    def place_of(self, document: int) -> str:
        if not len(self._line_starts):
            return f"document {document}"
        with (self.folder / "places.jsonl").open("rb") as file:
            file.seek(self._line_starts[document])
            return json.loads(file.readline())

    @cached_property
    def _line_starts(self) -> np.ndarray:
        with suppress(FileNotFoundError), (self.folder / "places.jsonl").open("rb") as file:
            return np.fromiter(itertools.accumulate(map(len, file), initial=0), np.int64)
        return np.zeros(0, np.int64)

    @property
    def facts(self) -> dict[str, Any]:
        return read_json(self.folder / "cache.json", _WITH_TURNS)


class RemoteTokens:
    """The `tokens.npy` of a cache in an object store, of which slices are read."""

    def __init__(self, folder: Path, reader: RemoteReader) -> None:
        self.url, self.reader = str(folder / "tokens.npy"), reader
        with (folder / "tokens.npy").open("rb") as file:
            np.lib.format.read_magic(file)
            (self.count,), _, self.dtype = np.lib.format.read_array_header_1_0(file)
            self.offset = file.tell()

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, span: slice) -> np.ndarray:
        return np.frombuffer(self.reader.read(self.piece(span)), self.dtype)

    def piece(self, span: slice) -> Piece:
        start, stop = (int(each) * self.dtype.itemsize for each in (span.start, span.stop))
        return self.url, self.offset + start, stop - start


def token_cache(
    identity: str, tokenizer: Any, documents: Callable[[], tuple[int, Read]]
) -> TokenCache:
    """`documents` gives their number and a reader. It is called only if the cache is not whole."""
    folder = cache_path(f"tokens-v{FORMAT}", identity)
    if not (folder / "cache.json").exists():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / ".lock"):  # a sweep's other jobs wait here
                if not (folder / "cache.json").exists():
                    _build(folder, tokenizer, *documents())
        except OSError as error:
            raise UserError(
                f"the token cache {folder} cannot be written: {error.strerror}.\nMake room, or set "
                "EVENSTEP_CACHE to another folder. What is tokenized so far is kept."
            ) from error
    return TokenCache(folder)


def _build(folder: Path, tokenizer: Any, count: int, read: Read) -> None:
    if tokenizer.eos_token_id is None:
        raise UserError(
            "dataset.tokenizer has no end-of-text token to put between documents.\nName a language "
            "model's tokenizer, such as gpt2. For an encoder such as BERT, use dataset=huggingface."
        )
    dtype = np.uint16 if len(tokenizer) <= 2**16 else np.uint32
    pieces = {
        folder / f"piece-{at}.npz": range(at, min(at + PIECE, count))
        for at in range(0, count, PIECE)
    }
    with tqdm(desc="Tokenizing", total=count, unit=" documents", delay=1) as bar:
        for path, span in pieces.items():
            if not (path.exists() and path.with_suffix(".tokens").exists()):
                with replacing(path) as file, replacing(path.with_suffix(".tokens")) as tokens:
                    np.savez(file, **TokenWriter(tokenizer, tokens, dtype).write(read(span)))
            bar.update(len(span))

    def joined(name: str) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.int64), *(_part(path, name) for path in pieces)])

    ends, digest = np.cumsum(joined("lengths")), hashlib.sha256()
    total = int(ends[-1]) if len(ends) else 0
    with replacing(folder / "tokens.npy") as file:  # streamed, so that memory stays flat
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": (total,)}
        np.lib.format.write_array_header_1_0(file, header)
        for path in pieces:
            with path.with_suffix(".tokens").open("rb") as tokens:
                while content := tokens.read(2**22):
                    file.write(content)
                    digest.update(content)
    for name, array in {"ends": ends, "prompts": joined("prompts")}.items():
        digest.update(array.tobytes())
        with replacing(folder / f"{name}.npy") as file:
            np.save(file, array)
    if len(groups := joined("groups")):
        digest.update(groups.tobytes())
        with replacing(folder / "groups.npy") as file:
            np.save(file, groups.view(np.uint64))
    with suppress(KeyError):  # an earlier release has made some of the pieces
        _write_places(folder, list(pieces))
    if len(turns := _turns(list(pieces))):
        digest.update(turns.tobytes())
        with replacing(folder / "turns.npy") as file:
            np.save(file, turns)
    facts = {
        "format": _WITH_TURNS if len(turns) else FORMAT,
        "documents": len(ends),
        "empty": 0 if len(turns) else count - len(ends),
        "hash": digest.hexdigest()[:16],
        "tokenizer": identity_of(tokenizer),
    }
    write_json(folder / "cache.json", facts)
    for path in [*folder.glob("piece-*"), *folder.glob(".*.partial")]:
        path.unlink()


def _turns(pieces: list[Path]) -> np.ndarray:
    turns, before = [np.zeros(0, np.int64)], 0
    for path in pieces:
        with np.load(path) as piece:
            turns.append(piece.get("turns", turns[0]) + before)
            before += piece["lengths"].sum()
    return np.concatenate(turns)


def _write_places(folder: Path, pieces: list[Path]) -> None:
    """Without the folder that they all start with, which may move."""
    shared = None
    for path in pieces:
        for place in _part(path, "places").tolist():
            shared = place[: place.rfind("/") + 1] if shared is None else shared
            while not place.startswith(shared):
                shared = shared[: shared.rfind("/", 0, -1) + 1]
    start = len(shared or "")
    with replacing(folder / "places.jsonl") as file:
        for path in pieces:
            places = _part(path, "places").tolist()
            file.writelines(json.dumps(each[start:]).encode() + b"\n" for each in places)


def _part(path: Path, name: str) -> np.ndarray:
    with np.load(path) as piece:
        return piece[name]
