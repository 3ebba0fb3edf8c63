"""How an error reaches the user."""

import os
import sys
import traceback

from evenstep.errors import UserError


def report(error: BaseException) -> str:
    """Prints a user's mistake as a message and anything else in full. Returns the message."""
    is_mistake = isinstance(error, UserError)
    if is_mistake and os.environ.get("HYDRA_FULL_ERROR") != "1":
        text = f"Error: {error}\n"
    else:
        text = "".join(traceback.format_exception(error))
    sys.stderr.write(text)
    sys.stderr.flush()
    return str(error) if is_mistake else f"{type(error).__name__}: {error}"


def is_lost_peer(error: BaseException) -> bool:
    """Whether this is the error that a rank gets when another has died. It hides the cause."""
    signs = ("gloo", "Connection closed by peer", "Connection reset by peer", "NCCL")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
