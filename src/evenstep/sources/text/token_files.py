"""Files of tokens that other tools have written, read in place.

These are Megatron's `.bin` with its `.idx`, llm.c's `.bin`, NumPy's `.npy`, and files with no
header, such as nanoGPT's. Each is read through once, for its hash and its largest token.
"""

import hashlib
import struct
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from evenstep.errors import UserError
from evenstep.sources.digest import digest
from evenstep.sources.index import Index, cached
from evenstep.sources.text.token_cache import FEW_DOCUMENTS

_LLM_C = {20240520: "<u2", 20240801: "<u4"}  # by the first number of its header
_LLM_C_HEADER = 1024
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # a mark, the version, the type, and two counts
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_BLOCK = 2**22  # tokens


class _Layout(NamedTuple):
    path: Path
    dtype: np.dtype
    offset: int
    size: int  # in tokens
    has_header: bool = True
    row_length: int | None = None  # of an array with two dimensions
    idx: Path | None = None  # Megatron's


@dataclass(eq=False)
class TokenFiles:
    """It stands in for a `TokenCache`. With `end_token`, a document ends after each of those."""

    paths: list[Path]
    vocabulary_size: int
    dtype: str | None
    end_token: int | None
    needs_documents: bool

    turns = groups = None

    def __post_init__(self) -> None:
        fitting = "uint16" if self.vocabulary_size <= 2**16 else "uint32"
        try:
            self._layouts = [_layout(path, np.dtype(self.dtype or fitting)) for path in self.paths]
            self._scans = list(map(self._scan, self._layouts))
        except OSError as error:
            raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from error
        for layout, scan in zip(self._layouts, self._scans, strict=True):
            self._check(layout, scan)
        self._bounds = np.cumsum([0, *(layout.size for layout in self._layouts)])
        self.largest = max(int(scan["extremes"][1, 0]) for scan in self._scans)
        hashes = [scan["hash"] for scan in self._scans]
        self.facts = {"hash": digest([hashes, self._ends if self.needs_documents else None])}

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def __getitem__(self, span: slice) -> np.ndarray:
        parts = []
        first = self._bounds.searchsorted(span.start, "right") - 1
        for number in range(first, self._bounds.searchsorted(min(span.stop, len(self)))):
            before = self._bounds[number]
            tokens = _mapped(self._layouts[number], self.facts["hash"])
            parts.append(tokens[max(span.start - before, 0) : span.stop - before])
        return np.concatenate(parts, dtype=np.int64, casting="unsafe")

    def array(self, name: str) -> Any:
        if name == "tokens":
            return self
        return self._ends if name == "ends" else np.zeros(len(self._ends), np.int64)

    @property
    def is_one_stretch(self) -> bool:
        return not self.needs_documents or len(self._ends) < FEW_DOCUMENTS

    def place_of(self, document: int) -> str:
        file = self._bounds.searchsorted(self._ends[document]) - 1
        first, stop = self._ends.searchsorted(self._bounds[file : file + 2], "right")
        name = self.paths[file].name
        return name if stop - first == 1 else f"{name}, document {document - first}"

    @cached_property
    def _ends(self) -> np.ndarray:
        """A file that does not say where its documents end is one."""
        ends = []
        for layout, scan, before in zip(self._layouts, self._scans, self._bounds, strict=False):
            own = scan["ends"]
            if layout.idx is not None:
                own = _megatron_index(layout.idx)[1]
            elif layout.row_length is not None and not len(own):
                own = np.arange(0, layout.size, layout.row_length)
            ends += [own + before, [before + layout.size]]
        return np.setdiff1d(np.concatenate(ends), [0])

    def _scan(self, layout: _Layout) -> Index:
        end_token = self.end_token if self.needs_documents and layout.idx is None else None

        def build() -> tuple[Index, list[str]]:
            hashed, ends = hashlib.sha256(), [np.zeros(0, np.int64)]
            least = most = (0, 0)  # a token, and its place
            for start in tqdm(range(0, layout.size, _BLOCK), layout.path.name, delay=1):
                block = _read(layout, start, _BLOCK)
                hashed.update(block.data)
                least = min(least, (int(block.min()), start + int(block.argmin())))
                most = max(most, (int(block.max()), start + int(block.argmax())))
                if end_token is not None:
                    ends.append(start + 1 + np.flatnonzero(block == end_token))
            found: Index = {
                "hash": np.frombuffer(hashed.digest(), np.uint8),
                "ends": np.concatenate(ends),
            }
            return found | {"extremes": np.array([least, most])}, [str(layout.path)]

        return cached("token-file", f"{layout} {end_token}", build)

    def _check(self, layout: _Layout, scan: Index) -> None:
        other_type = (
            "" if layout.has_header else f" If it is not {layout.dtype}, set dataset.dtype."
        )
        for token, place in scan["extremes"].tolist():
            if not 0 <= token < self.vocabulary_size:
                raise UserError(
                    f"{layout.path} has the token {token:,} at place {place:,}, and "
                    f"dataset.tokenizer has only {self.vocabulary_size:,}.\nName the tokenizer "
                    "that made it or, without one, its size, as in dataset.tokenizer=ids:50257."
                    + other_type
                )
        if not layout.has_header and self.dtype is None:
            # Read as a narrower type, a token's upper half passes for a token of its own.
            head = _read(layout, 0, 4096)
            if len(head) >= 16 and head[::2].max() > 1 >= head[1::2].max():
                raise UserError(
                    f"every second token of {layout.path} is 0 or 1 as {layout.dtype}, so it seems "
                    "to hold a wider type.\nSet dataset.dtype: uint32, int64 or, if it is right, "
                    f"{layout.dtype}."
                )
        has_ends = layout.idx is not None or layout.row_length or len(scan["ends"])
        if self.needs_documents and not has_ends:
            raise UserError(
                f"{layout.path} has no end-of-text token of dataset.tokenizer, so its documents "
                "cannot be told apart.\nName the tokenizer that made it, or set "
                "dataset.packing=stream."
            )


def _layout(path: Path, headless: np.dtype) -> _Layout:
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(_LLM_C_HEADER)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        layout = _numpy_layout(path)
    elif (index := path.with_suffix(".idx")).exists():
        dtype, ends = _megatron_index(index)
        layout = _Layout(path, dtype, 0, int(ends[-1]), idx=index)
    elif len(head) >= 12 and (known := _LLM_C.get(struct.unpack_from("<i", head)[0])):
        layout = _Layout(path, np.dtype(known), _LLM_C_HEADER, struct.unpack_from("<i", head, 8)[0])
    elif size % headless.itemsize:
        raise UserError(
            f"{path} has {size:,} bytes, which is no whole number of {headless} tokens.\n"
            "If it was cut, copy it again. If it holds another type, set dataset.dtype."
        )
    else:
        layout = _Layout(path, headless, 0, size // headless.itemsize, has_header=False)
    if size != (expected := layout.offset + layout.size * layout.dtype.itemsize):
        raise UserError(
            f"{path} has {size:,} bytes, and by {layout.idx or 'its header'} it should have "
            f"{expected:,}.\nIt may have been cut. Copy or make it again."
        )
    if not layout.size:
        raise UserError(f"{path} holds no token. Copy or make it again.")
    return layout


def _numpy_layout(path: Path) -> _Layout:
    try:
        array = np.load(path, mmap_mode="r")
    except ValueError as error:
        raise UserError(
            f"{path} was cut, or holds Python objects: {error}.\n"
            "Save it again, as one array of integers."
        ) from error
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2) or not array.flags.c_contiguous:
        raise UserError(
            f"{path} holds {array.dtype} of the shape {list(array.shape)}.\nSave the tokens as "
            "integers, in one or two dimensions, after np.ascontiguousarray."
        )
    row_length = array.shape[1] if array.ndim == 2 else None
    return _Layout(path, array.dtype, array.offset, array.size, row_length=row_length)


def _megatron_index(path: Path) -> tuple[np.dtype, np.ndarray]:
    """The tokens' type, and where each document ends."""
    header, size = _MEGATRON_HEADER, path.stat().st_size
    with path.open("rb") as file:
        mark, version, code, sequences, bounds = header.unpack(
            file.read(header.size).ljust(header.size, b"\0")
        )
        if (mark, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES:
            raise UserError(f"{path} is no index of Megatron's tokens.\nMake it again, or move it.")
        if size < header.size + 12 * sequences + 8 * bounds:
            raise UserError(f"{path} is shorter than its header says.\nCopy or make it again.")
        ends = np.cumsum(np.fromfile(file, "<i4", sequences), dtype=np.int64)
        firsts = np.fromfile(file, "<i8", bounds, offset=8 * sequences)  # each document's sequence
    chosen = np.append(firsts.clip(0, sequences), sequences)
    return np.dtype(_MEGATRON_TYPES[code]), np.concatenate([[0], ends])[chosen]


def _read(layout: _Layout, start: int, most: int) -> np.ndarray:
    offset = layout.offset + start * layout.dtype.itemsize
    return np.fromfile(layout.path, layout.dtype, min(most, layout.size - start), offset=offset)


@lru_cache(maxsize=128)  # each holds a file open
def _mapped(layout: _Layout, _version: str) -> np.ndarray:
    return np.asarray(np.memmap(layout.path, layout.dtype, "r", layout.offset, layout.size))
