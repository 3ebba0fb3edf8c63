"""The tree of `exact=true` is one tree, however its leaves are shared out."""

import math

from evenstep.distributed.exact import shares_of
from evenstep.distributed.tree import Node, push, walk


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
            for share in shares_of(total, 1, ranks):
                own = []
                for number in share:
                    push(own, Node(number, 1), number, total, pair)
                nodes, most = walk(share, total)
                assert nodes == [node for node, _ in own] and most <= 2 * math.log2(total) + 1
                for node, value in own:
                    push(whole, node, value, total, pair)
            assert [value for _, value in whole] == [written_out(0, 64, total)]
