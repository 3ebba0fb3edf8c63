"""The sharded tensors of a checkpoint: safetensors files, through torch.distributed.checkpoint.

The `.pt` file holds None in their places, and under `shards` it says where they are.
"""

import warnings
import zlib
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch

from evenstep.containers import map_with_paths, with_values_at
from evenstep.distributed.ranks import Ranks
from evenstep.dtensors import is_dtensor, local
from evenstep.errors import UserError
from evenstep.storage import sync_folder

warnings.filterwarnings("ignore", "torch.distributed is disabled.*single process")

_FILES_FOR_A_RANK = 16
_SMALL_FILE, _LARGE_FILE = 4 * 2**20, 256 * 2**20


@dataclass(frozen=True)
class ShardFolder:
    path: Path

    def write(self, state: dict[str, Any], writers: Ranks) -> dict[str, Any]:
        """A collective of `writers`. On rank 0 it returns the state as the `.pt` file holds it."""
        from torch.distributed import checkpoint

        found: list[tuple[list[Any], torch.Tensor]] = []
        state = map_with_paths(state, is_dtensor, lambda *each: found.append(each))
        # A tied weight is written once. Rank 0 names it, since a rank with no rows sees no tie.
        first: dict[int, str] = {}
        names = writers.broadcast(
            [first.setdefault(id(t), "/".join(map(str, p))) for p, t in found]
        )
        tensors, entries = {}, []
        for name, (path, tensor) in zip(names, found, strict=True):
            tensors[name] = tensor
            entries.append([path, name, list(tensor.shape), tensor.dtype])
        writer = checkpoint.HuggingFaceStorageWriter(
            str(self.path), _file_numbers(tensors, writers.world_size), save_distributed=True
        )
        # The tensors are on the host. Copying ahead would open a CUDA context on GPU 0.
        writer.per_thread_copy_ahead = 0
        try:
            checkpoint.save(tensors, storage_writer=writer, process_group=writers.host_group)
        except checkpoint.CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            raise OSError(str(cause)) from None
        if not writers.is_rank_zero:
            return {}
        for folder in (self.path, self.path.parent):
            sync_folder(folder)
        files = {each.name: _checksum(each) for each in sorted(self.path.glob("*.safetensors"))}
        return state | {"shards": {"folder": self.path.name, "files": files, "tensors": entries}}

    def attach(self, state: dict[str, Any]) -> dict[str, Any]:
        """The state with a `Stored` in each of those places."""
        found = [
            (path, Stored(self, name, torch.Size(shape), dtype))
            for path, name, shape, dtype in state["shards"]["tensors"]
        ]
        return with_values_at(state, found)

    def first_damaged(self, files: dict[str, int]) -> Path | None:
        paths = (self.path / name for name in files)
        return next((p for p in paths if not p.is_file() or _checksum(p) != files[p.name]), None)

    @cached_property
    def reader(self) -> Any:
        from torch.distributed.checkpoint import HuggingFaceStorageReader

        reader: Any = HuggingFaceStorageReader(str(self.path))
        reader.read_metadata = cache(reader.read_metadata)  # it is asked for each tensor
        return reader


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor that has not been read yet."""

    folder: ShardFolder
    name: str
    shape: torch.Size
    dtype: torch.dtype

    def read(self, target: torch.Tensor | None = None) -> torch.Tensor:
        """Into a DTensor it reads only this rank's rows."""
        from torch.distributed import checkpoint

        # torch warns of no_dist=True, although it is asked for.
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        target = torch.empty(self.shape, dtype=self.dtype) if target is None else target
        try:
            checkpoint.load({self.name: target}, storage_reader=self.folder.reader, no_dist=True)
        except checkpoint.CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            raise UserError(f"{self.folder.path} cannot be read: {cause}") from None
        return target


def in_memory(state: Any) -> Any:
    """With every tensor read, and none mapped from a file. Tied weights stay one tensor."""
    read: dict[Any, torch.Tensor] = {}

    def own(_path: list[Any], value: Stored | torch.Tensor) -> torch.Tensor:
        key = value.name if isinstance(value, Stored) else memory_of(value)
        if key not in read:
            read[key] = value.read() if isinstance(value, Stored) else value.clone()
        return read[key]

    return map_with_paths(state, is_tensor_or_stored, own)


def is_tensor_or_stored(value: Any) -> bool:
    return isinstance(value, Stored | torch.Tensor)


def memory_of(tensor: torch.Tensor) -> Any:
    """The same for two tensors that are one weight."""
    own = local(tensor)
    if own.layout != torch.strided or own.is_quantized or not own.numel():
        return id(tensor)
    return own.device, own.data_ptr(), tensor.shape, own.stride(), own.dtype


def _file_numbers(tensors: dict[str, torch.Tensor], ranks: int) -> dict[str, int]:
    """torch builds a file in memory, twice over, so each gets only a part of a rank's shard."""
    sizes = {name: each.numel() * each.element_size() // ranks for name, each in tensors.items()}
    limit = min(max(sum(sizes.values()) // _FILES_FOR_A_RANK, _SMALL_FILE), _LARGE_FILE)
    numbers, number, filled = {}, 1, 0
    for name, size in sizes.items():
        if filled and filled + size > limit:
            number, filled = number + 1, 0
        numbers[name] = number
        filled += size
    return numbers


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while piece := file.read(2**22):
            value = zlib.crc32(piece, value)
    return value
