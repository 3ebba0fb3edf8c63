"""Finishes the tree of `exact=true` across the ranks, one bucket of parameters at a time.

An all-to-all hands each rank one slice of every rank's partial sums, and the rank adds them up. On
several machines that happens first within each, so that only the sums which are left cross the
network. An all-gather then gives everyone the whole. Each number is added in the tree's order, so
the slicing changes no bit. What a rank lacks counts as -0.0, the one value that adds nothing even
to a zero's sign.

The exchanges are generators. Each yields once it has started a collective, so that the backward
pass can go on meanwhile. Every rank must advance them in the same order.
"""

from collections.abc import Generator
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import distributed as dist
from torch import nn

from evenstep.distributed.ranks import Ranks, all_gather_into
from evenstep.distributed.tree import Node, add_rows, merged

Gradients = list[torch.Tensor | None]
Nodes = tuple[Node, ...]

_BUCKET_BYTES = 25 * 2**20
_ALIGNMENT = 64  # elements; kernels choose their order of adding by a tensor's alignment


class Bucket:
    """Parameters of one dtype, laid out in one flat tensor, each with its own strides."""

    def __init__(self, parameters: list[nn.Parameter], world_size: int) -> None:
        self.parameters, self._places, end = parameters, [], 0
        for each in parameters:
            self._places.append((each.shape, torch.empty_like(each, device="meta").stride(), end))
            end += -(-each.numel() // _ALIGNMENT) * _ALIGNMENT
        self.size = -(-end // world_size) * world_size

    def empty(self) -> torch.Tensor:
        return self.parameters[0].new_empty(self.size)

    def views(self, flat: torch.Tensor) -> list[torch.Tensor]:
        return [flat.as_strided(*place) for place in self._places]

    def packed(self, gradients: Gradients) -> torch.Tensor:
        flat = self.empty()
        pairs = [(v, g) for v, g in zip(self.views(flat), gradients, strict=True) if g is not None]
        if len(pairs) < len(gradients):
            flat.fill_(-0.0)
        if pairs:
            torch._foreach_copy_([view for view, _ in pairs], [gradient for _, gradient in pairs])
        return flat


def make_buckets(parameters: list[nn.Parameter], world_size: int) -> list[Bucket]:
    """From the last parameter to the first, which is about the order of their gradients."""
    groups: list[list[nn.Parameter]] = []
    filling: dict[torch.dtype, tuple[list[nn.Parameter], int]] = {}
    for each in reversed(parameters):
        group, size = filling.get(each.dtype, ([], _BUCKET_BYTES))
        if size >= _BUCKET_BYTES:
            groups.append(group := [])
            size = 0
        group.append(each)
        filling[each.dtype] = group, size + each.nbytes
    return [Bucket(group, world_size) for group in groups]


class Level(NamedTuple):
    """The ranks that exchange together: those of a machine, or one of each machine."""

    group: Any
    width: int


def make_levels(ranks: Ranks) -> list[Level]:
    """A collective."""
    size, world_size = ranks.local_size, ranks.world_size
    if ranks.agree(size) and 1 < size < world_size and world_size % size == 0:
        inner, outer = ranks.groups(size)
        return [Level(inner, size), Level(outer, world_size // size)]
    return [Level(None, world_size)]


class Route:
    """Who sends which partial sums to this rank. `held` has every rank's, of `total` leaves."""

    def __init__(self, levels: list[Level], rank: int, held: tuple[Nodes, ...], total: int) -> None:
        self.levels, self.total, self.world_size = levels, total, len(held)
        self.senders: list[tuple[tuple[int, ...], Nodes]] = []  # by level: how many each, and which
        self.is_a_pair = sum(map(len, held)) <= 2 and max(map(len, held)) == 1
        for _, width in levels:
            groups = [held[first : first + width] for first in range(0, len(held), width)]
            own = groups[rank := rank // width]
            self.senders.append((tuple(map(len, own)), tuple(chain(*own))))
            held = tuple(merged(chain(*group), total) for group in groups)

    def reduce_scatter(
        self, sums: list[torch.Tensor], like: torch.Tensor
    ) -> Generator[None, None, list[tuple[Node, torch.Tensor]]]:
        """From this rank's flat partial sums to its slice of all ranks', added as far as can be."""
        size, later = len(like), self.world_size
        for (group, width), (counts, nodes) in zip(self.levels, self.senders, strict=True):
            size, later = size // width, later // width
            # A receiver gets the slices of all the ranks that it will pass them on to.
            parts = [flat.view(later, width, -1).transpose(0, 1) for flat in sums]
            sent = (
                parts[0].contiguous()
                if len(parts) == 1
                else torch.stack(parts, 1)
                if parts
                else like.new_empty(0)
            )
            received = like.new_empty(len(nodes), size)
            sizes = [size * count for count in counts], [size * len(parts)] * width
            work = dist.all_to_all_single(
                received.view(-1), sent.view(-1), *sizes, group, async_op=True
            )
            sums.clear()  # so that they are freed once they are sent
            del parts, sent
            yield
            work.wait()  # type: ignore[union-attr]
            stack: list[tuple[Node, torch.Tensor]] = []
            add_rows(stack, nodes, received, self.total)
            sums = [part for _, part in stack]
        return stack

    def all_reduce(
        self, sums: list[torch.Tensor], flat: torch.Tensor
    ) -> Generator[None, None, None]:
        """Leaves the whole tree's sum in `flat`, which is the first of `sums`, or else -0.0."""
        if self.world_size == 1:
            return
        if self.is_a_pair:  # two numbers have the same sum in either order
            work: Any = dist.all_reduce(flat, async_op=True)
        else:
            ((_, own),) = yield from self.reduce_scatter(sums, flat)
            work = all_gather_into(flat, own, async_op=True)
        yield
        work.wait()
