"""Signal handling shared by the launcher, the ranks and the workers. Does not import torch."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NoReturn

# SIGUSR2 is how submitit announces a time-out or a pre-emption.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGHUP)
received: set[int] = set()  # by this process, inside `handling`


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    """Installs a signal handler for the duration of the block."""
    if threading.current_thread() is not threading.main_thread():  # signal() would raise
        yield
        return

    def note_and_handle(number: int, frame: object) -> None:
        received.add(number)
        handler(number, frame)

    before = {number: signal.signal(number, note_and_handle) for number in unless_nohup(numbers)}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


def unless_nohup(numbers: Iterable[int]) -> list[int]:
    """A SIGHUP that is ignored stays ignored."""
    is_ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in numbers if not (number == signal.SIGHUP and is_ignored)]


def quit_now() -> NoReturn:
    """Exits at once, on a second Ctrl-C. Child processes notice and exit too."""
    os._exit(128 + signal.SIGINT)


def watch(condition: Callable[[], bool], action: Callable[[], None]) -> None:
    """Calls `action` from a thread, once, as soon as `condition` holds."""

    def poll() -> None:
        while not condition():
            time.sleep(0.1)
        action()

    threading.Thread(target=poll, daemon=True).start()


def when_orphaned(action: Callable[[], None], parent: int | None = None) -> None:
    """Calls `action` once the parent process dies. Polls, as a killed parent sends no signal."""
    parent = parent or os.getppid()
    watch(lambda: os.getppid() != parent, action)
