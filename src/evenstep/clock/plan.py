"""The plan: the schedule converted to step numbers, once, before training starts."""

import math
from dataclasses import dataclass, field
from fractions import Fraction

from evenstep.clock.durations import Duration
from evenstep.clock.ruler import Ruler
from evenstep.errors import UserError


def in_records(duration: Duration, ruler: Ruler) -> Fraction | None:
    """The duration as an exact number of records, or None if its unit is batches or %."""
    if duration.unit == "records":
        return duration.amount
    if duration.unit == "tokens":
        if ruler.tokens_per_record is None:
            raise UserError(
                f"{duration}, but the training set has no tokens_per_record.\n"
                "Use dataset=tokens, give your dataset that attribute, or write it in records."
            )
        return duration.amount / ruler.tokens_per_record
    if duration.unit != "epochs":
        return None
    if ruler.trained_per_epoch is None:
        raise UserError(
            f"{duration}, but schedule=by_batches has no epochs.\n"
            f"Write it in batches ({duration.key}=200batches), or use schedule=by_records."
        )
    return duration.amount * ruler.trained_per_epoch


@dataclass(frozen=True)
class Event:
    """Fires at the first step that reaches each multiple of a duration, and at the run's end."""

    every: Duration | None
    period: Fraction | None  # in records if there is a ruler, else in steps
    ruler: Ruler | None
    last_step: int
    _known: list[int] = field(default_factory=lambda: [0, 0], compare=False, repr=False)

    def next_after(self, step: int) -> int:
        if self.period is None:
            return self.last_step
        done = self.ruler.records_after(step) if self.ruler else step
        mark = (done // self.period + 1) * self.period
        return min(
            self.ruler.step_reaching(mark) if self.ruler else math.ceil(mark), self.last_step
        )

    def count_until(self, step: int) -> int:
        """How many multiples of the duration have been reached after this step."""
        if self.period is None:
            return 0
        done = self.ruler.records_after(step) if self.ruler else step
        return done * self.period.denominator // self.period.numerator

    def fires_at(self, step: int) -> bool:
        after, due = self._known
        if not after < step <= due:  # the loop asks at every step, so remember the next one
            due = self.next_after(step - 1)
            self._known[:] = step - 1, due
        return step == due

    def reaches_a_multiple_at(self, step: int) -> bool:
        """As `fires_at`, but not for the run's end alone."""
        return self.fires_at(step) and self.count_until(step) > self.count_until(step - 1)

    def first_steps(self, most: int) -> list[int]:
        """The first steps at which the event fires, up to `most` of them."""
        steps = [self.next_after(0)]
        while len(steps) < most and steps[-1] < self.last_step:
            steps.append(self.next_after(steps[-1]))
        return steps


def make_event(every: Duration | None, ruler: Ruler, total_steps: int) -> Event:
    if every is None:
        return Event(None, None, None, total_steps)
    if (records := in_records(every, ruler)) is not None:
        return Event(every, records, ruler, total_steps)
    steps = every.amount * total_steps / 100 if every.unit == "%" else every.amount
    return Event(every, steps, None, total_steps)


@dataclass(frozen=True)
class Plan:
    """How many steps a run has, and at which it validates, saves and logs. See `Schedule.resolve`.

    Args:
        ruler: Converts between steps, records, positions and epochs.
        total_steps: The number of optimizer steps in the run.
        validation: When to validate.
        checkpoint: When to save a checkpoint.
        log: When to log training metrics.
        checkpoint_seconds: Seconds between checkpoints, if their interval is given as wall time.
        validates_first: Whether to validate before the first step too.
    """

    ruler: Ruler
    total_steps: int
    validation: Event
    checkpoint: Event
    log: Event
    checkpoint_seconds: float | None = None
    validates_first: bool = False

    def steps(self, after: int = 0) -> range:
        return range(after + 1, self.total_steps + 1)

    def to_steps(self, duration: Duration) -> int:
        """The first step that reaches the duration. It may lie past the run's end."""
        if (records := in_records(duration, self.ruler)) is not None:
            return self.ruler.step_reaching(records)
        share = Fraction(self.total_steps, 100) if duration.unit == "%" else 1
        return math.ceil(duration.amount * share)

    def to_position(self, duration: Duration) -> int:
        """The position of the first record that comes after the duration."""
        records = in_records(duration, self.ruler)
        if records is None:
            return self.ruler.positions(self.to_steps(duration) + 1).start
        return self.ruler.position_after(records)

    def to_last_steps(self, duration: Duration) -> int:
        """As `to_steps`, for a duration that ends with the run, where batches may be larger."""
        if (records := in_records(duration, self.ruler)) is None:
            return self.to_steps(duration)
        return self.ruler.steps_holding(records, self.total_steps)

    def position_before_end(self, duration: Duration) -> int:
        """The position that lies this duration before the end of the run."""
        if (records := in_records(duration, self.ruler)) is not None:
            total = self.ruler.records_after(self.total_steps)
            return self.ruler.position_after(max(total - records, Fraction(0)))
        return self.ruler.positions(max(self.total_steps - self.to_steps(duration), 0) + 1).start

    @property
    def end_position(self) -> int:
        return self.ruler.positions(self.total_steps).stop
