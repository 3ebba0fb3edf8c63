"""What a run prints and logs goes to the terminal and to `train.log`."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO, cast

from evenstep.names import is_under
from evenstep.secret_values import scrubbed
from evenstep.user_code import is_users

_FORMAT = "[%(asctime)s][%(name)s][%(levelname)s] %(message)s"
# They log each of the Hub's requests, with its 404s, and each look for a store's keys.
_CHATTY = ("httpx", "httpx2", "botocore")


class RunLog:
    """Holds its lines back until `open`, so that a refused run leaves nothing in the folder."""

    def __init__(self) -> None:
        self._held: list[str] | None = []
        self._descriptor: int | None = None

    def open(self, path: Path | None) -> None:
        """None is for a rank that cannot see the folder."""
        held, self._held = self._held or [], None
        if path is not None:
            self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            self.write("".join(held))

    def write(self, text: str) -> None:
        if self._held is not None:
            self._held.append(text)
        elif self._descriptor is not None:
            with suppress(OSError):  # a full disk is reported where it costs more than a line
                os.write(self._descriptor, scrubbed(text).encode(errors="backslashreplace"))

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._held = self._descriptor = None


class Tee:
    """A stream that outlives its reader, as after `| head`, and copies whole lines to a log."""

    def __init__(self, stream: TextIO, log: RunLog | None = None, prefix: str = "") -> None:
        self.stream, self._log, self._prefix, self._line = stream, log, prefix, ""

    def write(self, text: str) -> int:
        size, text = len(text), scrubbed(text)
        *lines, rest = (self._line + text).split("\n")
        # Of a progress bar, which redraws its line, only the last state is kept.
        lines, self._line = [each.rpartition("\r")[2] for each in lines], rest.rpartition("\r")[2]
        shown = "".join(f"{self._prefix}{each}\n" for each in lines) if self._prefix else text
        self._safely(lambda: self.stream.write(shown))
        if self._log is not None and lines:
            self._log.write("".join(f"{each}\n" for each in lines))
        if self._prefix:
            self.flush()
        return size

    def flush(self) -> None:
        self._safely(lambda: self.stream.flush())  # `sys.stdout` may be None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def _safely(self, action: Callable[[], object]) -> None:
        if self.stream is None:
            return
        try:
            action()
        except OSError:  # from now on it goes nowhere, or Python's last flush would fail too
            with suppress(OSError), Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())


@contextmanager
def teeing(log: RunLog | None = None, prefix: str = "") -> Iterator[None]:
    out, err = (cast(TextIO, Tee(stream, log, prefix)) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield
        finally:
            out.flush()


@contextmanager
def showing_logs(log: RunLog, verbose: bool | str | list[str]) -> Iterator[None]:
    """Sends `logging` to stderr from INFO up, as a Hydra app does. `verbose` is Hydra's.

    A library's INFO lines go only to the log.
    """

    def is_for_console(record: logging.LogRecord) -> bool:
        is_wanted = bool(verbose) or record.levelno > logging.INFO
        return is_wanted or is_under(record.name, ("hydra",)) or is_users(record.pathname)

    root = logging.getLogger()
    level = root.level
    # After the user's own `basicConfig`, the terminal has them already.
    has_terminal = any(type(each) is logging.StreamHandler for each in root.handlers)
    shown = logging.StreamHandler(log if has_terminal else sys.stderr)
    logged = logging.StreamHandler(log)
    shown.addFilter(is_for_console)
    logged.addFilter(lambda record: not is_for_console(record))
    for handler in (shown, logged):
        handler.setFormatter(logging.Formatter(_FORMAT, "%H:%M:%S"))
        root.addHandler(handler)
    root.setLevel(logging.DEBUG if verbose is True else min(level, logging.INFO))
    for name in _CHATTY if not verbose else ():
        logging.getLogger(name).setLevel(logging.WARNING)
    for name in (
        [verbose] if isinstance(verbose, str) else verbose if isinstance(verbose, list) else ()
    ):
        logging.getLogger(name).setLevel(logging.DEBUG)
    try:
        yield
    finally:
        root.removeHandler(shown)
        root.removeHandler(logged)
        root.setLevel(level)
