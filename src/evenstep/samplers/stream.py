"""One rank's part of the stream: the micro-batches that a loader is asked for."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from evenstep.clock import Plan
from evenstep.keys import Ints
from evenstep.samplers.slicing import Slicing

# A sampler costs more per call than per position, so it is asked for this many at once.
_BLOCK = 8192

ENDLESS = 2**62  # stands for the length of an iterable


class Sampler(Protocol):
    def records_at(self, positions: Ints) -> Ints:
        """The record at each position: a pure function, of any positions in any order."""


@dataclass(frozen=True, slots=True)
class MicroBatch:
    positions: range
    records: Ints
    batch_start: int  # the first position of the whole step, over all ranks


@dataclass(frozen=True)
class Stream:
    plan: Plan
    sampler: Sampler
    slicing: Slicing
    rank: int = 0

    def micro_batches(self, after_step: int = 0) -> Iterator[MicroBatch]:
        """Runs straight through epoch ends, and computes nothing for earlier steps."""
        block, records = range(0), np.empty(0, dtype=np.int64)
        for step in self.plan.steps(after_step):
            batch = self.plan.ruler.positions(step)
            if batch.stop > block.stop:
                stop = min(max(batch.stop, batch.start + _BLOCK), self.plan.end_position)
                block = range(batch.start, stop)
                records = self.sampler.records_at(np.arange(block.start, block.stop))
            for positions in self.slicing.deal(batch, self.rank):
                at = positions.start - block.start
                yield MicroBatch(positions, records[at : at + len(positions)], batch.start)


def one_pass(size: int, batch_size: int, rank: int, world_size: int) -> Iterator[MicroBatch]:
    """A rank's part of one pass in the dataset's own order, with nothing padded or dropped."""
    for start in range(rank * batch_size, size, world_size * batch_size):
        positions = range(start, min(start + batch_size, size))
        yield MicroBatch(positions, np.arange(positions.start, positions.stop), start)
