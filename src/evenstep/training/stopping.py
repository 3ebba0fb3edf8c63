"""Stop signals and wall-time limits. One rank may notice them first, so the ranks vote."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from evenstep.distributed.ranks import Ranks
from evenstep.signals import STOP_SIGNALS, handling, quit_now

# A vote is an all-reduce, so fast steps share one.
_SECONDS_BETWEEN_VOTES = 0.2
_MOST_STEPS_BETWEEN_VOTES = 16


class Stop:
    def __init__(
        self,
        ranks: Ranks,
        deadline: float | None = None,
        save_every_seconds: float | None = None,
    ) -> None:
        self.ranks, self.deadline, self.save_every_seconds = ranks, deadline, save_every_seconds
        self.signalled = threading.Event()
        self.agreed = self.save_is_due = False
        self._interrupted = False
        self._next_vote = self._voted_at = 0
        self._vote_time = self._save_time = time.monotonic()

    @contextmanager
    def listening(self) -> Iterator[None]:
        with handling(STOP_SIGNALS, self._on_signal):
            yield

    def is_requested(self) -> bool:
        """Whether this rank has had a signal, or has reached the time limit."""
        return self.signalled.is_set() or (
            self.deadline is not None and time.time() >= self.deadline
        )

    def vote(self, step: int, now: bool = False, save: bool = False) -> None:
        """Sets `agreed` and `save_is_due`, at the same step on every rank. `save` asks for one."""
        if step < self._next_vote and not now:
            return
        clock = time.monotonic()
        stop = self.is_requested()
        save |= clock - self._save_time >= (self.save_every_seconds or float("inf"))
        if self.ranks.world_size == 1:
            self.agreed, self.save_is_due = stop, save
            return
        step_time = (clock - self._vote_time) / (step - self._voted_at) if self._voted_at else 1.0
        *votes, step_time = self.ranks.all_reduce_max([stop, save, step_time])
        self.agreed, self.save_is_due = map(bool, votes)
        gap = min(int(_SECONDS_BETWEEN_VOTES / max(step_time, 1e-6)), _MOST_STEPS_BETWEEN_VOTES)
        self._next_vote, self._voted_at, self._vote_time = step + gap, step, clock

    def saved(self) -> None:
        self.save_is_due, self._save_time = False, time.monotonic()

    def _on_signal(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT:
            if self._interrupted:
                quit_now()
            self._interrupted = True
        self.signalled.set()
