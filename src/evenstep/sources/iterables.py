"""Lays positions over an iterable dataset, in an order that no rank or worker count changes.

A dataset that offers shards is read in up to `MOST_LANES` lanes; any other is one lane. A block
is one chunk from each lane that still has records, and it is shuffled as a whole.
"""

import copy
import io
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from evenstep.keys import derive, derive_one, root_key, seed_globals
from evenstep.samplers.permutation import permute

MOST_LANES = 8
_UNSHUFFLED_BLOCK = 256

# How far a lane has been read: which of its shards, and that shard's own state.
Mark = dict[str, Any]


@dataclass
class Chunk:
    items: list[Any]
    mark: Mark | None  # after these items; None when the lane has ended for this pass


class Lanes:
    def __init__(self, dataset: Any, seed: int, buffer: int | None) -> None:
        self.dataset, self.seed, self.buffer = dataset, seed, buffer
        self.shards = dataset.num_shards if _offers_shards(dataset) else 1
        self.count = min(self.shards, MOST_LANES)
        self.chunk_size = -(-(buffer or _UNSHUFFLED_BLOCK) // self.count)
        self.keeps_state = _keeps_state(dataset)

    def start_of_pass(self) -> dict[int, Mark]:
        return {lane: {"shard": 0, "state": None} for lane in range(self.count)}

    def order(self, size: int, purpose: str, pass_number: int, block: int = 0) -> list[int]:
        if self.buffer is None or size < 2:
            return list(range(size))
        key = derive_one(root_key(self.seed, purpose), pass_number)
        return permute(np.arange(size), size, derive(key, np.full(size, block))).tolist()

    def chunks(self, mine: Sequence[int], bookmark: dict[str, Any], passes: int) -> Iterator[Chunk]:
        """The chunks of some lanes from a bookmark on, in the order in which blocks take them."""
        block, marks = bookmark["block"], bookmark["marks"]
        for number in range(bookmark["pass"], passes):
            live = {n: self._read(n, number, block, marks[n]) for n in mine if n in marks}
            while live:
                for lane in list(live):
                    yield (chunk := next(live[lane]))
                    if chunk.mark is None:
                        del live[lane]
            block, marks = 0, self.start_of_pass()

    def _read(self, lane: int, pass_number: int, block: int, mark: Mark) -> Iterator[Chunk]:
        shards = self.order(self.shards, "shards", pass_number)[lane :: self.count]
        source: Any = None
        at = mark["shard"]

        def items() -> Iterator[Any]:
            nonlocal source, at
            for at in range(mark["shard"], len(shards)):
                source = self.dataset
                if _offers_shards(source):
                    source = source.shard(num_shards=self.shards, index=shards[at])
                if hasattr(source, "set_epoch"):
                    source.set_epoch(pass_number)
                if at == mark["shard"] and mark["state"] is not None:
                    source.load_state_dict(copy.deepcopy(mark["state"]))
                yield from source

        remaining = items()
        for number in itertools.count(block):
            seed_globals(self.seed, f"iterable {pass_number} {lane}", number)
            chunk = list(itertools.islice(remaining, self.chunk_size))
            if len(chunk) < self.chunk_size:
                yield Chunk(chunk, None)
                return
            state = copy.deepcopy(source.state_dict()) if self.keeps_state else None
            yield Chunk(chunk, {"shard": at, "state": state})


def _offers_shards(dataset: Any) -> bool:
    """As Hugging Face's streaming datasets do."""
    return isinstance(getattr(dataset, "num_shards", None), int) and hasattr(dataset, "shard")


def _keeps_state(dataset: Any) -> bool:
    """Whether it has a state that a checkpoint could give back."""
    if not (hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")):
        return False
    try:
        torch.save(dataset.state_dict(), stored := io.BytesIO())
        torch.load(io.BytesIO(stored.getvalue()), weights_only=True)
    except Exception:
        return False
    return True
