"""Signal handling shared by the launcher, the ranks and the workers. Does not import torch."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NoReturn

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    """Installs a signal handler for the duration of the block."""
    if threading.current_thread() is not threading.main_thread():  # signal() would raise
        yield
        return
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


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
