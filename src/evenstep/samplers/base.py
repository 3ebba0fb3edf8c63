"""The interface that a sampler implements."""

from abc import abstractmethod
from typing import Protocol

from evenstep.rng import Ints


class Sampler(Protocol):
    """Maps positions in the training stream to record indices. Only `records_at` is required."""

    group_size: int = 1  # this many consecutive records must stay in one micro-batch
    pattern_size: int = 1  # every batch must start at a multiple of this

    @abstractmethod
    def records_at(self, positions: Ints) -> Ints:
        """The record index at each position. Must be a pure function: calls come in any order."""

    def notes(self) -> list[str]:
        """Notes to print with the plan."""
        return []

    def warnings(self, positions: int) -> list[str]:
        """Warnings to print with the plan, for a run that reads this many positions."""
        return []

    def passes(self, positions: int) -> dict[str, float]:
        """How many passes over each part of the dataset a run of this many positions makes."""
        return {}
