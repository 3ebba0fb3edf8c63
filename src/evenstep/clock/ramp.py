"""`batch_ramp`: a batch size that grows during the run, over the same stream of records."""

import bisect
import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

from evenstep.clock.durations import DurationText, parse_duration
from evenstep.clock.plan import in_records
from evenstep.clock.ruler import Ruler
from evenstep.errors import UserError, require_at_least, require_at_most


@dataclass(frozen=True)
class RampStage:
    until: DurationText
    batch_size: int


class Stretch(NamedTuple):
    """Batches of one size."""

    steps_before: int
    start: int  # the position of its first record
    size: int


@dataclass(frozen=True)
class RampRuler(Ruler):
    """No position is skipped under a ramp, so positions and records are the same count."""

    stretches: tuple[Stretch, ...] = ()

    @property
    def full_sizes(self) -> list[int]:
        return list(dict.fromkeys([self.batch_size, *(each.size for each in self.stretches)]))

    @property
    def batch_sizes(self) -> list[int]:
        sizes = self.full_sizes
        if (epoch := self._cut_every) is not None:
            sizes = [min(size, epoch) for size in sizes]
            sizes += [n % s.size for s in self.stretches for n in (epoch, -s.start % epoch)]
        return [size for size in dict.fromkeys(sizes) if size]

    def positions(self, step: int) -> range:
        return range(self.records_after(step - 1), self.records_after(step))

    def records_after(self, step: int) -> int:
        number = bisect.bisect(self.stretches, step, key=lambda each: each.steps_before)
        before, start, size = self.stretches[max(number - 1, 0)]
        if (epoch := self._cut_every) is None or step - before < -(-(-start % epoch) // size):
            return start + (step - before) * size
        head = -start % epoch  # what is left of the epoch in which the stretch starts
        epochs, batches = divmod(step - before - -(-head // size), -(-epoch // size))
        return start + head + epochs * epoch + batches * size

    def steps_holding(self, records: Fraction, last_step: int) -> int:
        start = math.floor(self.records_after(last_step) - records)
        steps = range(1, last_step + 1)
        return last_step - bisect.bisect_right(steps, start, key=self.records_after)

    def step_reaching(self, records: Fraction | int) -> int:
        number = bisect.bisect(self.stretches, records, key=lambda each: each.start)
        before, start, size = self.stretches[max(number - 1, 0)]
        left = math.ceil(records) - start
        if (epoch := self._cut_every) is None or left <= (head := -start % epoch):
            return before + -(-left // size)
        epochs, rest = divmod(left - head, epoch)
        return before + -(-head // size) + epochs * -(-epoch // size) + -(-rest // size)

    @property
    def _cut_every(self) -> int | None:
        return self.records_per_epoch if self.last_batch == "short" else None


def with_ramp(ruler: Ruler, stages: list[RampStage]) -> RampRuler:
    if ruler.last_batch == "drop":
        raise UserError(
            "batch_ramp cannot go with schedule.last_batch=drop, whose records depend on the batch "
            "size.\nUse schedule.last_batch=carry or short."
        )
    ramped = RampRuler(
        ruler.batch_size, ruler.records_per_epoch, ruler.last_batch, ruler.tokens_per_record
    )
    steps = position = 0
    for number, stage in enumerate(stages):
        key = f"batch_ramp.{number}"
        require_at_least(f"{key}.batch_size", stage.batch_size, 1)
        require_at_most(f"{key}.batch_size", stage.batch_size, 10_000_000)
        if (until := parse_duration(f"{key}.until", stage.until)).unit == "%":
            raise UserError(
                f"{until}, but the run's steps depend on the ramp. Write it in records."
            )
        ramped = replace(
            ramped, stretches=(*ramped.stretches, Stretch(steps, position, stage.batch_size))
        )
        records = in_records(until, ruler)
        end = int(until.amount) if records is None else ramped.step_reaching(records)
        if end <= steps:
            raise UserError(
                f"{until} leaves that stage no batch. Each until counts from the start."
            )
        steps, position = end, ramped.records_after(end)
    return replace(
        ramped, stretches=(*ramped.stretches, Stretch(steps, position, ruler.batch_size))
    )
