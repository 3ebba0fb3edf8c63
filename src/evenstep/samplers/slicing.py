"""How a step's batch is split into micro-batches, and which rank gets each."""

from dataclasses import dataclass

from evenstep.clock.ruler import Ruler
from evenstep.errors import UserError, require_at_least


def share(count: int, parts: int, part: int) -> slice:
    """Slice number `part` of `parts` contiguous, near-equal slices. The first ones are longer."""
    size, remainder = divmod(count, parts)
    start = part * size + min(part, remainder)
    return slice(start, start + size + (part < remainder))


def exact_micro_batch_size(batch_size: int) -> int:
    """The cut of `exact=true` if none is given. Stored runs rely on it never changing."""
    count = 8 if batch_size >= 64 else 4 if batch_size >= 16 else 2 if batch_size >= 4 else 1
    return -(-batch_size // count)


@dataclass(frozen=True)
class Slicing:
    """Splits a step's batch across ranks, and into micro-batches for gradient accumulation."""

    world_size: int = 1
    micro_batch_size: int | None = None
    group_size: int = 1  # this many consecutive records stay in one micro-batch
    in_turn: bool = False  # deals them like cards, and not in one stretch for each rank

    def check(self, ruler: Ruler, pattern_size: int = 1) -> None:
        """Refuses sizes that cannot be split. Batches must start at multiples of `pattern_size`."""
        if self.micro_batch_size is not None:
            require_at_least("micro_batch_size", self.micro_batch_size, 1)
        if ramp := ruler.full_sizes[1:]:
            if pattern_size > self.group_size or any(size % self.group_size for size in ramp):
                raise UserError(
                    "batch_ramp would split the sampler's batches or groups, whose records depend "
                    "on the batch size.\nUse another sampler, or no ramp."
                )
        if (smallest := min(ruler.full_sizes)) < self.world_size:
            raise UserError(
                f"batch_size={smallest} is counted over all ranks, and there are "
                f"{self.world_size}.\nRaise batch_size, or lower launch.nproc."
            )
        sizes = {"batch_size": ruler.batch_size, "micro_batch_size": self.micro_batch_size}
        for key, size in sizes.items():
            if size is not None and size % self.group_size:
                raise UserError(
                    f"{key}={size} would split the sampler's groups of {self.group_size} records.\n"
                    f"Make it a multiple of {self.group_size}."
                )
        if ruler.last_batch != "carry" and (ruler.records_per_epoch or 0) % pattern_size:
            raise UserError(
                f"schedule.last_batch={ruler.last_batch} would split the sampler's groups: an "
                f"epoch of {ruler.records_per_epoch} records is no multiple of {pattern_size}.\n"
                "Use schedule.last_batch=carry, or schedule=by_records with such a multiple."
            )

    def deal(self, positions: range, rank: int) -> list[range]:
        """A rank's micro-batches of one step. Rank 0 always has one; another may have none."""
        size = self.micro_batch_size
        if size is None and self.world_size == 1:
            return [positions]
        starts = range(0, len(positions), size or self.group_size)
        mine = starts[share(len(starts), self.world_size, rank)]
        if self.in_turn:
            mine = starts[rank :: self.world_size]
        if size is None:
            return [positions[mine.start : mine.stop]] if mine else []
        return [positions[at : at + size] for at in mine]

    def sizes(self, batch_size: int) -> list[list[int]]:
        """The sizes of each rank's micro-batches."""
        return [
            [len(micro_batch) for micro_batch in self.deal(range(batch_size), rank)]
            for rank in range(self.world_size)
        ]
