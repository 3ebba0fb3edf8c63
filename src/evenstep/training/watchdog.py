"""Ends a run that hangs: at `launch.stall_limit`, or soon after it has been told to stop."""

import os
import select
import signal
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from evenstep.distributed.ranks import Ranks
from evenstep.errors import UserError
from evenstep.loaders.base import Loader
from evenstep.signals import STOP_SIGNALS

# After a request to stop: how long to wait for progress, unless two steps have taken longer.
_GRACE_SECONDS = 10.0
_SECONDS_FOR_STUCK_RANK_TO_SPEAK = 2.0
_TICK = 0.1
_ADVICE = "`evenstep resume` continues from the last checkpoint."
_ENGINE = str(Path(__file__).parents[1]) + os.sep
_LIBRARIES = (str(Path(torch.__file__).parent) + os.sep, _ENGINE, "<")


class Hung(UserError):
    pass


class Watchdog:
    """A thread that counts the time since the last `beat`. `give_up` must end the process."""

    def __init__(
        self,
        ranks: Ranks,
        deadline: float | None,
        give_up: Callable[[Hung], None],
        loaders: Sequence[Loader] = (),
    ) -> None:
        self.ranks, self.deadline, self.loaders = ranks, deadline, loaders
        self.stall_limit: float | None = None
        self._give_up = [give_up]
        self._is_saving = False  # a request to stop waits for a save, however long it takes
        self._beats = 0
        self._done = threading.Event()

    def beat(self) -> None:
        self._beats += 1

    def limit_stalls(self, seconds: float | None) -> None:
        """From now on, so that the time it takes to open the data does not count."""
        self.beat()
        self.stall_limit = seconds

    def before_giving_up(self, action: Callable[[Hung], None]) -> None:
        self._give_up.insert(0, action)

    @contextmanager
    def saving(self) -> Iterator[None]:
        self._is_saving = True
        try:
            yield
        finally:
            self._is_saving = False

    def stand_down(self) -> None:
        self._done.set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        # Python runs no signal handler while the main thread is stuck in C, but it does write here.
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        is_main = threading.current_thread() is threading.main_thread()
        before = signal.set_wakeup_fd(writer, warn_on_full_buffer=False) if is_main else -1
        thread = threading.Thread(
            target=self._watch, args=(reader, threading.get_ident()), daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            self.stand_down()
            if is_main:
                signal.set_wakeup_fd(before)
            os.write(writer, b"\0")
            thread.join()
            os.close(reader)
            os.close(writer)

    def _watch(self, signals: int, watched: int) -> None:
        beats, idle, idle_since_request, longest, requested = 0, 0.0, 0.0, 0.0, False
        while not self._done.is_set():
            start = time.monotonic()
            if select.select([signals], [], [], _TICK)[0]:
                requested |= bool({*os.read(signals, 256)} & {*STOP_SIGNALS})
            requested |= self.deadline is not None and time.time() >= self.deadline
            passed = min(time.monotonic() - start, 1.0)  # time spent suspended does not count
            if beats != self._beats:
                # The start-up and the first step say nothing of how long later steps take.
                longest = 0.0 if beats == 0 else idle if beats <= 2 else max(longest, idle)
                beats, idle, idle_since_request = self._beats, 0.0, 0.0
            idle += passed
            idle_since_request += passed if requested and not self._is_saving else 0.0
            if self.stall_limit is not None and idle > self.stall_limit:
                self._end(watched, f"for launch.stall_limit={self.stall_limit:g}seconds")
            elif idle_since_request > max(_GRACE_SECONDS, 2 * longest):
                self._end(
                    watched, f"for {idle:.0f} seconds, and so could not save when told to stop"
                )

    def _end(self, watched: int, how_long: str) -> None:
        stack = traceback.extract_stack(sys._current_frames()[watched])
        innermost = stack[-1]
        in_collective = "distributed" in innermost.filename or "backward" in innermost.name
        if self.ranks.device.type == "cuda":  # NCCL's calls return at once, and a later one blocks
            in_collective |= not torch.cuda.default_stream(self.ranks.device).query()
        if self.ranks.world_size > 1 and in_collective:
            who, where = self._ranks_that_others_wait_for(), "The other ranks are waiting."
        else:
            who, where = f"rank {self.ranks.rank}", self._whereabouts(stack)
        if not self._done.is_set():
            for action in self._give_up:
                action(Hung(f"{who} made no progress {how_long}. {where}\n{_ADVICE}"))

    def _ranks_that_others_wait_for(self) -> str:
        """A stuck rank that can still speak ends the run first, and says where it is."""
        store, silent = self.ranks.store, []
        with suppress(RuntimeError):
            if store is not None:
                store.set(f"waiting/{self.ranks.rank}", "")
                time.sleep(_SECONDS_FOR_STUCK_RANK_TO_SPEAK)
                silent = [
                    r for r in range(self.ranks.world_size) if not store.check([f"waiting/{r}"])
                ]
        return f"rank {', '.join(map(str, silent))}" if silent else "a collective of all ranks"

    def _whereabouts(self, stack: traceback.StackSummary) -> str:
        python = sysconfig.get_path("stdlib")
        for frame in reversed(stack):
            name = frame.filename
            if name.startswith(f"{_ENGINE}loaders"):
                activities = filter(None, (loader.activity() for loader in self.loaders))
                return f"It is waiting for data: {next(activities, 'the loader gives none')}."
            is_python = name.startswith(python) and "site-packages" not in name
            if not (is_python or name.startswith(_LIBRARIES)):
                break
        else:
            frame = stack[-1]
        return f"It is in {frame.name} ({frame.filename}, line {frame.lineno})."
