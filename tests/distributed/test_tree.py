"""The tree of `exact=true` is one tree, however its leaves are shared out."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from evenstep.distributed import exchange
from evenstep.distributed.exact import shares_of
from evenstep.distributed.tree import Node, push, walk
from evenstep.samplers.slicing import Slicing, exact_micro_batch_size


def written_out(first, size, total):
    if size == 1:
        return first
    left = written_out(first, size // 2, total)
    right = first + size // 2
    return left if right >= total else (left, written_out(right, size // 2, total))


def test_every_share_gives_the_same_tree_and_few_partial_sums():
    def pair(left, right):
        return left, right

    for total in range(1, 41):
        for ranks in range(1, 10):
            whole = []
            for share in shares_of(list(map(len, Slicing(ranks, 1).sizes(total)))):
                own = []
                for number in share:
                    push(own, Node(number, 1), number, total, pair)
                nodes, most = walk(share, total)
                assert nodes == [node for node, _ in own] and most <= 2 * math.log2(total) + 1
                for node, value in own:
                    push(whole, node, value, total, pair)
            assert [value for _, value in whole] == [written_out(0, 64, total)]


def test_the_cut_that_exact_chooses_is_pinned_and_leaves_no_record_alone():
    cuts = {1: 1, 3: 3, 4: 2, 15: 8, 16: 4, 48: 12, 63: 16, 64: 8, 100: 13, 4096: 512}
    assert {size: exact_micro_batch_size(size) for size in cuts} == cuts
    assert all(size % exact_micro_batch_size(size) != 1 for size in range(2, 500))


class Cluster(TorchDispatchMode):
    """Plays every rank in one process. It counts the bytes between machines, and torch's calls."""

    def __init__(self, nodes, size):
        super().__init__()
        self.nodes, self.size, self.posted, self.crossed, self.calls = nodes, size, {}, 0, 0

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        self.calls += 1
        return operator(*args, **(kwargs or {}))

    def levels(self, rank):
        everyone, first = range(self.nodes * self.size), rank - rank % self.size
        groups = everyone[first : first + self.size], everyone[rank % self.size :: self.size]
        return [exchange.Level(group, len(group)) for group in groups if len(group) > 1]

    def post(self, *arguments, async_op):
        self.posted[self.rank] = arguments
        return SimpleNamespace(wait=lambda: None)

    def deliver(self):
        posted, self.posted = self.posted, {}
        for rank, (received, sent, *rest) in posted.items():
            if (
                not rest
            ):  # an all-gather: in a ring, a machine's last rank passes on all but a slice
                received.copy_(torch.cat([posted[other][1] for other in sorted(posted)]))
                self.crossed += (rank % self.size == 0) * (received.nbytes - sent.nbytes)
                continue
            group, parts = rest[2], []
            for other in group:
                parts.append(posted[other][1].split(posted[other][3])[group.index(rank)])
                self.crossed += parts[-1].nbytes * (other // self.size != rank // self.size)
            received.copy_(torch.cat(parts))

    def all_reduce(self, leaves, monkeypatch):
        monkeypatch.setattr(exchange.dist, "all_to_all_single", self.post)
        monkeypatch.setattr(exchange, "all_gather_into", self.post)
        total, flats, running = len(leaves), [], []
        shares = shares_of(list(map(len, Slicing(self.nodes * self.size, 1).sizes(total))))
        held = tuple(tuple(walk(share, total)[0]) for share in shares)
        for rank, nodes in enumerate(held):
            sums = [added(written_out(*node, total), leaves).clone() for node in nodes]
            flats.append(sums[0] if sums else torch.empty_like(leaves[0]))
            route = exchange.Route(self.levels(rank), rank, held, total)
            running.append(route.all_reduce(sums, flats[-1]))
        while True:
            with self:
                for self.rank, each in enumerate(running):
                    next(each, None)
            if not self.posted:
                return flats
            self.deliver()


def added(tree, leaves):
    return (
        added(tree[0], leaves) + added(tree[1], leaves) if isinstance(tree, tuple) else leaves[tree]
    )


@pytest.mark.parametrize(("nodes", "size", "total"), [(1, 3, 7), (2, 2, 3), (3, 2, 13), (2, 3, 29)])
def test_every_rank_gets_the_trees_sum_on_any_machines(monkeypatch, nodes, size, total):
    leaves = torch.randn(total, 120, generator=torch.Generator().manual_seed(0))
    for flat in Cluster(nodes, size).all_reduce(leaves, monkeypatch):
        assert flat.equal(added(written_out(0, 32, total), leaves))


@pytest.mark.parametrize("total", [64, 256])
def test_8_machines_of_8_send_no_more_than_ddp_and_work_by_level(monkeypatch, total):
    leaves = torch.randn(total, 640, generator=torch.Generator().manual_seed(0))
    large, small = Cluster(8, 8), Cluster(2, 4)
    for cluster in (large, small):
        assert cluster.all_reduce(leaves, monkeypatch)[-1].equal(
            added(written_out(0, 256, total), leaves)
        )
    ring = 2 * leaves[0].nbytes * 63 / 64  # what leaves a machine in DDP's all-reduce
    assert large.crossed / 8 / ring == pytest.approx((7 / 8 + 63 / 64) / (2 * 63 / 64))
    assert large.calls / 64 < 1.5 * small.calls / 8  # for each rank, with 8 times the ranks
