"""The fixed binary tree over which `exact=true` adds up a step's micro-batches.

Node (start, size) is the sum of micro-batches start to start + size - 1, as far as they exist. Its
size is a power of two that divides its start, and its value is that of its left half plus that of
its right half. Nothing in that depends on who computes which node, so neither does the rounding.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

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
