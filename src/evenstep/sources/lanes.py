"""`dataset.lanes`: an iterable that each rank reads only a part of.

The shards are dealt to N lanes once. Lane l fills slots l * B / N to (l + 1) * B / N of every batch
of B records, and the lanes are dealt whole to ranks and workers. So a step's records depend on N,
and on neither of those. Each lane makes its own passes, and has its own shuffle buffer.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from evenstep.clock.ruler import Ruler
from evenstep.errors import UserError, require_at_least
from evenstep.samplers.slicing import Slicing, share
from evenstep.sources.iterables import ShardGroups

# Where a lane can be read from: its pass, block and mark there, and the records before that.
Bookmark = dict[str, Any]
START: Bookmark = {"pass": 0, "block": 0, "mark": {"shard": 0, "state": None}, "records": 0}


@dataclass(frozen=True)
class Lanes:
    count: int
    batch_size: int  # in training, of a whole step
    rank: int
    world_size: int

    @property
    def mine(self) -> range:
        return range(self.count)[share(self.count, self.world_size, self.rank)]

    @property
    def slots(self) -> int:
        """Of one lane, in each batch."""
        return self.batch_size // self.count

    def check(self, ruler: Ruler, slicing: Slicing, shards: int) -> None:
        key, ranks = f"dataset.lanes={self.count}", slicing.world_size
        require_at_least("dataset.lanes", self.count, 1)
        micro, own = slicing.micro_batch_size or 1, self.batch_size // ranks
        problems = {
            f"is more than dataset.train's {shards} shard(s). It needs num_shards and "
            "shard(num_shards, index), and no take() or skip().\nLower it, or split the data into "
            "more files.": shards < self.count,
            f"does not divide batch_size={self.batch_size}. Change either.": self.batch_size
            % self.count,
            f"cannot be shared out over {ranks} ranks. Make it a multiple.": self.count % ranks,
            f"gives each rank {own} records of a step, which micro_batch_size={micro} does not "
            "divide. Change that.": own % micro,
            "fills fixed slots of every batch, so it cannot go with batch_ramp.": ruler.full_sizes[
                1:
            ],
            "needs full batches. Use schedule.last_batch=carry.": ruler.last_batch != "carry",
        }
        for problem in filter(problems.get, problems):
            raise UserError(f"{key} {problem}")


class LaneReader(ShardGroups):
    """Its groups are the lanes."""

    def __init__(self, dataset: Any, seed: int, buffer: int | None, count: int) -> None:
        super().__init__(dataset, seed, buffer)
        self.count, self.chunk_size = count, -(-buffer // count) if buffer else 16

    def shards_of(self, group: int, pass_number: int) -> list[int]:
        """Neighbours if nothing is shuffled, so that the lanes in a row are the dataset's order."""
        own = self.order(self.shards, "lanes", 0)[share(self.shards, self.count, group)]
        return [own[n] for n in self.order(len(own), "lane's shards", pass_number, group)]

    def one_pass(self, lane: int) -> Iterator[Any]:
        chunks = self.read(lane, 0, 0, START["mark"])
        return itertools.chain.from_iterable(chunk.items for chunk in chunks)

    def records(self, lane: int, at: Bookmark) -> Iterator[tuple[Any, Bookmark]]:
        """Without end. Each comes with a bookmark at or before it."""
        bookmark = at
        while True:
            for chunk in self.read(lane, at["pass"], at["block"], at["mark"]):
                if not chunk.items and at["block"] == 0:
                    raise UserError(
                        f"lane {lane} has no record in its shards, {self.shards_of(lane, 0)}.\n"
                        "Remove the empty shards, or lower dataset.lanes."
                    )
                for n in self.order(len(chunk.items), f"lane {lane}", at["pass"], at["block"]):
                    yield chunk.items[n], bookmark
                records = at["records"] + len(chunk.items)
                if chunk.mark is None:
                    at = bookmark = START | {"pass": at["pass"] + 1, "records": records}
                else:
                    at = at | {"block": at["block"] + 1, "mark": chunk.mark, "records": records}
                    bookmark = at if self.keeps_state else bookmark
