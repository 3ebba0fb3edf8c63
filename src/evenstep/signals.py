"""What the launcher, the ranks and the workers share in handling signals. Needs no torch."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # only it may handle them
        yield
        return
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


def quit_now() -> NoReturn:
    """For a second Ctrl-C. Children notice that their parent has gone, and follow."""
    os._exit(128 + signal.SIGINT)


def watch(condition: Callable[[], bool], action: Callable[[], None]) -> None:
    """Calls `action` from a thread, once, as soon as `condition` holds."""

    def poll() -> None:
        while not condition():
            time.sleep(0.1)
        action()

    threading.Thread(target=poll, daemon=True).start()


def when_orphaned(action: Callable[[], None], parent: int | None = None) -> None:
    """A parent that gets SIGKILL cannot tell its children, so they look for themselves."""
    parent = parent or os.getppid()
    watch(lambda: os.getppid() != parent, action)
