"""The fixed binary tree over which `exact=true` adds up a step's micro-batches.

Node (start, size) is the sum of micro-batches start to start + size - 1, as far as they exist. Its
size is a power of two that divides its start, and its value is that of its left half plus that of
its right half. Nothing in that depends on who computes which node, so neither does the rounding.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple, TypeVar

from torch import Tensor

T = TypeVar("T")


class Node(NamedTuple):
    start: int
    size: int


def push(
    stack: list[tuple[Node, T]], node: Node, value: T, total: int, add: Callable[[T, T], T]
) -> None:
    """Adds the next node of `total` micro-batches, and merges pairs like a binary counter."""
    while node.size < total:
        start, size = node
        if start % (2 * size) == 0 and start + size >= total:  # its right neighbour does not exist
            node = Node(start, 2 * size)
        elif start % (2 * size) and stack and stack[-1][0] == (start - size, size):
            node, value = Node(start - size, 2 * size), add(stack.pop()[1], value)
        else:
            break
    stack.append((node, value))


def walk(micro_batches: range, total: int) -> tuple[list[Node], int]:
    """The partial sums that a rank with these micro-batches ends with, and the most at a time."""
    stack: list[tuple[Node, None]] = []
    most = 0
    for number in micro_batches:
        most = max(most, len(stack) + 1)
        push(stack, Node(number, 1), None, total, lambda *_: None)
    return [node for node, _ in stack], most


def merged(nodes: Iterable[Node], total: int) -> tuple[Node, ...]:
    """What is left of these partial sums once all that can be added are."""
    stack: list[tuple[Node, None]] = []
    for node in nodes:
        push(stack, node, None, total, lambda *_: None)
    return tuple(node for node, _ in stack)


def add_rows(
    stack: list[tuple[Node, Tensor]], nodes: tuple[Node, ...], rows: Tensor, total: int
) -> None:
    """Pushes a row for each node. Where they pair up, a whole level of the tree is one addition."""
    while (parents := _parents(nodes)) is not None:
        nodes, rows = parents, rows[0::2] + rows[1::2]
    for node, row in zip(nodes, rows, strict=True):
        push(stack, node, row, total, Tensor.add)


@lru_cache(maxsize=1024)
def _parents(nodes: tuple[Node, ...]) -> tuple[Node, ...] | None:
    lefts = nodes[0::2]
    rights = tuple(Node(start + size, size) for start, size in lefts if start % (2 * size) == 0)
    if not nodes or len(nodes) % 2 or rights != nodes[1::2]:
        return None
    return tuple(Node(start, 2 * size) for start, size in lefts)
