"""Reads an iterable dataset in an order that does not depend on the number of ranks or workers.

A group is some shards that one reader goes through in order. A sharded dataset has up to
`MOST_GROUPS` groups, and any other has one. A chunk is a run of consecutive records of one group.
A block is one chunk from each unfinished group, and serves as the shuffle buffer.
"""

import copy
import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from evenstep.attributes import find_inside
from evenstep.errors import UserError
from evenstep.rng import derive, derive_one, root_key, seed_globals
from evenstep.samplers.permutation import permute
from evenstep.sources.dataset import about

MOST_GROUPS = 8
_UNSHUFFLED_BLOCK = 256

# How far a group has been read: its current shard, and that shard's state_dict.
Mark = dict[str, Any]


@dataclass
class Chunk:
    items: list[Any]
    mark: Mark | None  # after these items; None when the group has ended for this pass


class ShardGroups:
    def __init__(self, dataset: Any, seed: int, buffer: int | None) -> None:
        self.dataset, self.seed, self.buffer = dataset, seed, buffer
        self._cuts = _takes_and_skips(dataset)
        # Hugging Face's `shard` would give each shard its own part of a `take` or a `skip`.
        self._is_sharded = _offers_shards(dataset) and not self._cuts
        self.shards = dataset.num_shards if self._is_sharded else 1
        # And its `set_epoch` would change which records they cut from shuffled or sharded data.
        self._sets_epoch = not self._cuts or not (
            getattr(dataset, "num_shards", 1) > 1 or find_inside(self._cuts, _is_shuffle)
        )
        self.count = min(self.shards, MOST_GROUPS)
        self.chunk_size = -(-(buffer or _UNSHUFFLED_BLOCK) // self.count)
        self.keeps_state = False  # whether marks hold the dataset's state

    def start_of_pass(self) -> dict[int, Mark]:
        return {group: {"shard": 0, "state": None} for group in range(self.count)}

    def order(self, size: int, purpose: str, pass_number: int, block: int = 0) -> list[int]:
        if self.buffer is None or size < 2:
            return list(range(size))
        key = derive_one(root_key(self.seed, purpose), pass_number)
        return permute(np.arange(size), size, derive(key, np.full(size, block))).tolist()

    def chunks(self, mine: Sequence[int], bookmark: dict[str, Any], passes: int) -> Iterator[Chunk]:
        """The chunks of the groups `mine`, round-robin, starting from a bookmark."""
        block, marks = bookmark["block"], bookmark["marks"]
        for number in range(bookmark["pass"], passes):
            live = {n: self.read(n, number, block, marks[n]) for n in mine if n in marks}
            while live:
                for group in list(live):
                    yield (chunk := next(live[group]))
                    if chunk.mark is None:
                        del live[group]
            block, marks = 0, self.start_of_pass()

    def shards_of(self, group: int, pass_number: int) -> list[int]:
        return self.order(self.shards, "shards", pass_number)[group :: self.count]

    def read(self, group: int, pass_number: int, block: int, mark: Mark) -> Iterator[Chunk]:
        shards = self.shards_of(group, pass_number)
        source: Any = None
        at = mark["shard"]

        def items() -> Iterator[Any]:
            nonlocal source, at
            for at in range(mark["shard"], len(shards)):
                source = self.dataset
                if self._is_sharded:
                    source = source.shard(num_shards=self.shards, index=shards[at])
                if self._sets_epoch and hasattr(source, "set_epoch"):
                    source.set_epoch(pass_number)
                if at == mark["shard"] and mark["state"] is not None:
                    source.load_state_dict(copy.deepcopy(mark["state"]))
                yield from source

        remaining = items()
        for number in itertools.count(block):
            seed_globals(self.seed, f"iterable {pass_number} {group}", number)
            chunk = list(itertools.islice(remaining, self.chunk_size))
            if len(chunk) < self.chunk_size:
                yield Chunk(chunk, None)
                return
            state = copy.deepcopy(source.state_dict()) if self.keeps_state else None
            yield Chunk(chunk, {"shard": at, "state": state})


def _offers_shards(dataset: Any) -> bool:
    """Whether it has the sharding interface of Hugging Face's streaming datasets."""
    return isinstance(about(dataset).num_shards, int) and hasattr(dataset, "shard")


def _takes_and_skips(dataset: Any) -> list[object]:
    """A Hugging Face stream has no public way to ask, so this goes by its parts' class names."""
    return list(find_inside(dataset, lambda each: _is_part(each, "Take", "Skip")).values())


def has_shuffle_buffer(dataset: Any) -> bool:
    """Whether it is a shuffled Hugging Face stream, whose state leaves the buffer's records out."""
    return bool(find_inside(dataset, _is_shuffle))


def _is_shuffle(value: object) -> bool:
    return _is_part(value, "BufferShuffled")


def _is_part(value: object, *kinds: str) -> bool:
    if not type(value).__module__.startswith("datasets."):
        return False
    known = dir(sys.modules["datasets.iterable_dataset"])
    for kind in kinds:  # or a stream of a later release would pass for one without that part
        if not any(name.startswith(kind) for name in known):
            raise UserError(
                f"evenstep cannot read streams of datasets {sys.modules['datasets'].__version__}, "
                f"which has no {kind}.\nInstall an earlier one, or set dataset.streaming=false."
            )
    return type(value).__name__.startswith(kinds)
