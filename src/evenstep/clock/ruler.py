"""Conversions between steps, records, positions and epochs."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Literal

LastBatch = Literal["carry", "short", "drop"]


@dataclass(frozen=True)
class Ruler:
    """Converts between steps, records, positions and epochs.

    Steps count from 1. "Step 0" is the moment before training.
    """

    batch_size: int
    records_per_epoch: int | None
    last_batch: LastBatch
    tokens_per_record: int | None = None

    @cached_property
    def _epoch(self) -> tuple[int, int, int]:
        """The steps, positions and trained records in one cycle of the batch sizes."""
        size, epoch = self.batch_size, self.records_per_epoch
        if epoch is None or self.last_batch == "carry":
            return 1, size, size
        if self.last_batch == "short":
            return -(-epoch // size), epoch, epoch
        return epoch // size, epoch, epoch // size * size

    @property
    def trained_per_epoch(self) -> int | None:
        """The records trained on in one epoch: `drop` does not count what it skips."""
        if self.records_per_epoch is None or self.last_batch == "carry":
            return self.records_per_epoch
        return self._epoch[2]

    @property
    def batch_sizes(self) -> list[int]:
        """The size of a full batch, and of an epoch's short last batch if there is one."""
        trained = self._epoch[2]
        sizes = {min(self.batch_size, trained), trained % self.batch_size} - {0}
        return sorted(sizes, reverse=True)

    @property
    def full_sizes(self) -> list[int]:
        """The sizes that the config asks for."""
        return [self.batch_size]

    def positions(self, step: int) -> range:
        steps, length, _ = self._epoch
        epoch, batch = divmod(step - 1, steps)
        start = epoch * length + batch * self.batch_size
        return range(start, min(start + self.batch_size, (epoch + 1) * length))

    def records_after(self, step: int) -> int:
        steps, _, trained = self._epoch
        epochs, batches = divmod(step, steps)
        return epochs * trained + batches * self.batch_size

    def epoch_after(self, step: int) -> float | None:
        trained = self.trained_per_epoch
        return None if trained is None else self.records_after(step) / trained

    def steps_holding(self, records: Fraction, last_step: int) -> int:
        """How many steps, up to that one, it takes to train on so many records."""
        return self.step_reaching(records)

    def step_reaching(self, records: Fraction | int) -> int:
        """The first step after which at least this many records have been trained on."""
        steps, _, trained = self._epoch
        epochs, rest = divmod(math.ceil(records), trained)
        return epochs * steps + -(-rest // self.batch_size)

    def position_after(self, records: Fraction | int) -> int:
        """The position of the next record to train on, after training on this many records."""
        _, length, trained = self._epoch
        epochs, rest = divmod(math.ceil(records), trained)
        return epochs * length + rest
