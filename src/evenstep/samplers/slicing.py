"""How a step's batch is cut into micro-batches and dealt to the ranks."""

from dataclasses import dataclass

from evenstep.errors import UserError, require_at_least


def share(count: int, parts: int, part: int) -> slice:
    """One of `parts` contiguous, near-equal shares. The first ones take the remainder."""
    size, remainder = divmod(count, parts)
    start = part * size + min(part, remainder)
    return slice(start, start + size + (part < remainder))


@dataclass(frozen=True)
class Slicing:
    world_size: int = 1
    micro_batch_size: int | None = None

    def check(self, batch_size: int) -> None:
        if self.micro_batch_size is not None:
            require_at_least("micro_batch_size", self.micro_batch_size, 1)
        if batch_size < self.world_size:
            raise UserError(
                f"batch_size={batch_size} is counted over all ranks, and there are "
                f"{self.world_size}.\nRaise batch_size, or lower launch.nproc."
            )

    def deal(self, positions: range, rank: int) -> list[range]:
        """A rank's micro-batches of one step. Rank 0 always has one; another may have none."""
        size = self.micro_batch_size
        if size is None:
            mine = positions[share(len(positions), self.world_size, rank)]
            return [mine] if mine else []
        starts = range(0, len(positions), size)
        return [positions[at : at + size] for at in starts[share(len(starts), self.world_size, rank)]]

    def sizes(self, batch_size: int) -> list[list[int]]:
        """The sizes of each rank's micro-batches."""
        return [
            [len(micro_batch) for micro_batch in self.deal(range(batch_size), rank)]
            for rank in range(self.world_size)
        ]
