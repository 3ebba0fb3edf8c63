"""One rank's part of the stream: the micro-batches that a loader is asked for."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from evenstep.clock import Plan
from evenstep.rng import Ints
from evenstep.samplers.base import Sampler
from evenstep.samplers.slicing import Slicing

# A call to the sampler has a high fixed cost, so it is asked for this many positions at once.
_BLOCK = 8192

ENDLESS = 2**62  # used as the length of an iterable dataset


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
        """This rank's micro-batches after `after_step`, with no pause at the end of an epoch."""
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


def one_pass(
    size: int, batch_size: int, rank: int, world_size: int, micro_batch_size: int | None = None
) -> Iterator[MicroBatch]:
    """A rank's part of one pass in the dataset's own order, with nothing padded or dropped."""
    step = micro_batch_size or batch_size
    for start in range(rank * batch_size, size, world_size * batch_size):
        batch = range(start, min(start + batch_size, size))
        for positions in (batch[at : at + step] for at in range(0, len(batch), step)):
            yield MicroBatch(positions, np.arange(positions.start, positions.stop), start)
