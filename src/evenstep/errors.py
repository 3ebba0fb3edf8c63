"""Mistakes that the user can fix. They are printed without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """The message names the key or file, the cause and the fix."""


class SharedError(UserError):
    """Raised on every rank at once, so that one reports it and none needs a restart."""


def nearest(name: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the known names closest to a misspelt one."""
    choices = sorted(set(known))
    if close := difflib.get_close_matches(name, choices):
        return f"Did you mean {' or '.join(prefix + each for each in close)}?"
    return f"Choose from: {', '.join(choices)}." if choices else "Remove it."


def require_at_least(key: str, value: float, least: float) -> None:
    if not value >= least:  # written this way round so that NaN is refused too
        raise UserError(f"{key}={value}, but it must be at least {least}.")


def missing_extra(choice: str, extra: str) -> UserError:
    return UserError(
        f"{choice} needs a package that is not installed.\n"
        f'In the project\'s folder, run: pip install -e ".[{extra}]"'
    )
