"""Adapts a torch Sampler or batch sampler to lookup by position."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from evenstep.errors import UserError
from evenstep.rng import Ints, seed_globals
from evenstep.samplers.base import Sampler

# The global generators are reseeded for each chunk, so other code's draws cannot affect it.
_CHUNK = 1024


class Replayed(Sampler):
    """Runs the same torch sampler on every rank. To reach a position, it iterates up to it."""

    _drawn: Ints  # the records from position `_start` on

    def __init__(
        self, make: Callable[[], Iterable[Any]], dataset_size: int, seed: int, batch_size: int
    ) -> None:
        self.make, self.dataset_size, self.seed, self.batch_size = (
            make,
            dataset_size,
            seed,
            batch_size,
        )
        self.pattern_size = 1
        self._rewind()

    def records_at(self, positions: Ints) -> Ints:
        first, last = int(positions.min()), int(positions.max())
        if first < self._start:
            self._rewind()
        while (end := self._start + len(self._drawn)) <= last:
            passed = min(first - self._start, len(self._drawn))
            self._drawn = np.concatenate([self._drawn[passed:], self._chunk(end)])
            self._start += passed
        return self._drawn[positions - self._start]

    def notes(self) -> list[str]:
        notes = [
            f"{self.name} runs whole on every rank. A resume draws all its earlier indices again, "
            "though it reads no earlier record."
        ]
        if self.pattern_size > 1:
            notes.append("A last batch of a pass that is shorter than batch_size is left out.")
        return notes

    def _rewind(self) -> None:
        seed_globals(self.seed, "sampler", 0)
        sampler = self.make()
        self.name = type(sampler).__name__
        self._indices = self._passes(sampler)
        self._start, self._drawn = 0, self._chunk(0)

    def _chunk(self, position: int) -> Ints:
        seed_globals(self.seed, "sampler chunk", position)
        records = np.fromiter(itertools.islice(self._indices, _CHUNK), np.int64)
        if len(wrong := records[(records < 0) | (records >= self.dataset_size)]):
            raise UserError(
                f"the sampler {self.name} gave index {wrong[0]}, but dataset.train has "
                f"{self.dataset_size} records."
            )
        return records

    def _passes(self, sampler: Any) -> Iterator[int]:
        for number in itertools.count():
            for each in (sampler, getattr(sampler, "sampler", None)):
                if hasattr(each, "set_epoch"):
                    each.set_epoch(number)  # type: ignore[union-attr]
            given, short = False, None
            for drawn in sampler:
                if np.ndim(drawn) == 0:
                    given = True
                    yield int(drawn)
                    continue
                self.pattern_size = self.batch_size
                if short is not None or len(drawn) > self.batch_size:
                    raise self._wrong_batch(len(drawn) if short is None else short)
                if len(drawn) < self.batch_size:
                    short = len(drawn)
                    continue
                given = True
                yield from map(int, drawn)
            if short is not None and not given:
                raise self._wrong_batch(short)
            if not given:
                raise UserError(f"the sampler {self.name} gave no index in pass {number + 1}.")

    def _wrong_batch(self, size: int) -> UserError:
        return UserError(
            f"the sampler {self.name} gave a batch of {size}, but batch_size={self.batch_size}.\n"
            "Its batches are whole steps, over all ranks: make the two equal."
        )
