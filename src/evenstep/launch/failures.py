"""How an error reaches the user."""

import errno
import os
import sys
import traceback
from contextlib import suppress
from pathlib import Path

from evenstep.errors import UserError
from evenstep.secret_values import scrubbed

_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LOST_PEER = ("closed by peer", "reset by peer", "Broken pipe", "remote process exited")


def report(error: BaseException, folder: str | None = None) -> str:
    """Prints a user's mistake as a message and anything else in full. Returns the message.

    With the run's folder, a traceback goes to its `train.log` too.
    """
    if isinstance(error, OSError) and error.errno in _DISK_IS_FULL:
        error = UserError(f"{error}\nMake room on the disk, and run the command again.")
    is_mistake = isinstance(error, UserError)
    if is_mistake and os.environ.get("HYDRA_FULL_ERROR") != "1":
        text = f"Error: {error}\n"
    else:
        text = "".join(traceback.format_exception(error))
    sys.stderr.write(text := scrubbed(text))
    sys.stderr.flush()
    if not is_mistake:
        append_to_log(folder, text)
    return scrubbed(str(error) if is_mistake else f"{type(error).__name__}: {error}")


def append_to_log(folder: str | None, text: str) -> None:
    if folder is not None and (log := Path(folder, "train.log")).exists():
        with suppress(OSError), log.open("a", encoding="utf-8", errors="replace") as file:
            file.write(text)


def is_lost_peer(error: BaseException) -> bool:
    """Whether this is the error that a rank gets when another has died. It hides the cause."""
    is_collective = any(name in str(error) for name in ("gloo", "NCCL"))
    return (
        isinstance(error, RuntimeError)
        and is_collective
        and any(s in str(error) for s in _LOST_PEER)
    )
