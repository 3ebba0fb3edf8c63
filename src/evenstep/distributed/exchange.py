"""Finishes the tree of `exact=true` across the ranks, one bucket of parameters at a time.

An all-to-all hands each rank one slice of every rank's partial sums. The rank finishes the tree for
its slice, and an all-gather gives everyone the whole. Each number is added in the tree's order, so
the slicing changes no bit. What a rank lacks counts as -0.0, the one value that adds nothing even
to a zero's sign.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import distributed as dist
from torch import nn

from evenstep.distributed.ranks import Ranks
from evenstep.distributed.tree import Node, push

Gradients = list[torch.Tensor | None]

_BUCKET_BYTES = 25 * 2**20
_ALIGNMENT = 64  # elements; kernels choose their order of adding by a tensor's alignment


class Bucket:
    """Parameters of one dtype, laid out in one flat tensor, each with its own strides."""

    def __init__(self, parameters: list[nn.Parameter], world_size: int) -> None:
        self.parameters, self._places, end = parameters, [], 0
        for each in parameters:
            self._places.append((each.shape, torch.empty_like(each, device="meta").stride(), end))
            end += -(-each.numel() // _ALIGNMENT) * _ALIGNMENT
        self.slice_size = -(-end // world_size)
        self.size = self.slice_size * world_size

    def empty(self, size: int | None = None) -> torch.Tensor:
        return self.parameters[0].new_empty(self.size if size is None else size)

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


class Exchange:
    """Of one bucket. Every rank must make it, and call `gather`, in the same order."""

    def __init__(
        self,
        bucket: Bucket,
        partial_sums: list[Gradients],
        nodes: Sequence[Sequence[Node]],
        total: int,
        ranks: Ranks,
    ) -> None:
        """`nodes` are every rank's partial sums, of `total` micro-batches."""
        self.bucket, self.total = bucket, total
        self._flats = [bucket.packed(each) for each in partial_sums]
        self._works: list[Any] = []
        self._slices: list[tuple[Node, torch.Tensor]] = []
        if sum(map(len, nodes)) <= 2 and max(map(len, nodes)) == 1:
            # Two numbers have the same sum in either order, so a plain all-reduce is exact.
            self._flats = self._flats or [bucket.empty().fill_(-0.0)]
            if ranks.world_size > 1:
                self._works.append(dist.all_reduce(self._flats[0], async_op=True))
            return
        size = bucket.slice_size
        for turn in range(max(map(len, nodes))):
            senders = [each[turn] for each in nodes if turn < len(each)]
            sent = self._flats[turn] if turn < len(self._flats) else bucket.empty(0)
            received = bucket.empty(size * len(senders))
            sizes_in = [size if turn < len(each) else 0 for each in nodes]
            sizes_out = [len(sent) // ranks.world_size] * ranks.world_size
            self._works.append(
                dist.all_to_all_single(received, sent, sizes_in, sizes_out, async_op=True)
            )
            self._slices += zip(senders, received.split(size), strict=True)

    def gather(self) -> None:
        if not self._slices:
            return
        self._wait()
        stack: list[tuple[Node, torch.Tensor]] = []
        for node, part in sorted(self._slices, key=lambda each: each[0]):
            push(stack, node, part, self.total, torch.Tensor.add_)
        self._flats, self._slices = self._flats[:1] or [self.bucket.empty()], []
        parts = list(self._flats[0].split(self.bucket.slice_size))
        self._works.append(dist.all_gather(parts, stack[0][1], async_op=True))

    def result(self) -> list[torch.Tensor]:
        """The whole step's gradient for each of the bucket's parameters."""
        self._wait()
        return self.bucket.views(self._flats[0])

    def _wait(self) -> None:
        while self._works:
            self._works.pop().wait()
