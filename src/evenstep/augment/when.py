"""When an augmentation is active. Decided by position, so prefetching cannot shift it."""

import numpy as np
from numpy.typing import NDArray

from evenstep.augment.base import Place
from evenstep.clock.durations import DurationText, parse_duration
from evenstep.clock.plan import Plan
from evenstep.errors import UserError
from evenstep.samplers.stream import ENDLESS


class When:
    """Limits an augmentation to a part of the run.

    Args:
        plan: The run's plan, which converts durations to positions.
        start: Turn it on after this duration. None means from the first record.
        until: Turn it off after this duration, counted from the start of the run.
        off_for_last: Turn it off this long before the end of the run.
        ramp: For this long after `start`, the fraction of augmented records rises from 0 to 1.
    """

    def __init__(
        self,
        plan: Plan,
        start: DurationText | None = None,
        until: DurationText | None = None,
        off_for_last: DurationText | None = None,
        ramp: DurationText | None = None,
    ) -> None:
        def position(name: str, text: str | None, default: int) -> int:
            if text is None:
                return default
            duration = parse_duration(f"augment.when.{name}", text)
            return (plan.position_before_end if name == "off_for_last" else plan.to_position)(
                duration
            )

        end = ENDLESS
        self.start, self.ramp = position("start", start, 0), position("ramp", ramp, 0)
        self.stop = min(position("until", until, end), position("off_for_last", off_for_last, end))
        # Asking for the length keeps a sweep from sharing steps, so only a start does.
        if self.start >= self.stop or (self.start and self.start >= plan.end_position):
            raise UserError("augment.when leaves no record to augment. Check its durations.")

    def active(self, place: Place) -> NDArray[np.bool_] | None:
        """A mask of the records to augment, or None if all of them are to be augmented."""
        positions = place.positions
        if self.start + self.ramp <= positions.start and positions.stop <= self.stop:
            return None
        at = np.arange(positions.start, positions.stop)
        ramped = place.uniform("ramp", 1)[:, 0] * self.ramp <= at - self.start
        return ramped & (at < self.stop)


def is_on(when: When | None, place: Place) -> bool:
    """Whether the place's first record is to be augmented."""
    if not place.training or when is None:
        return place.training
    active = when.active(place)
    return active is None or bool(active[0])
