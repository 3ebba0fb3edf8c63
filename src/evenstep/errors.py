"""Mistakes that the user can fix. They are printed without a traceback."""

import difflib
import shlex
import sys
from collections.abc import Iterable
from importlib import metadata


class UserError(Exception):
    """A mistake that the user can fix. The message names the key or file, the cause and the fix."""


class SharedError(UserError):
    """A UserError raised on every rank at once. One rank reports it, and none is restarted."""


class StorageError(UserError):
    """The run's folder is full or gone. A restart would not help."""


def nearest(name: str, known: Iterable[str], prefix: str = "") -> str:
    """A "Did you mean ...?" sentence for an error message.

    Args:
        name: The misspelt name.
        known: The valid names. All are listed if none is close.
        prefix: Text to put before each close match, such as `model.`.
    """
    choices = sorted(set(known))
    if close := difflib.get_close_matches(name, choices):
        return f"Did you mean {' or '.join(prefix + each for each in close)}?"
    return f"Choose from: {', '.join(choices)}." if choices else "Remove it."


def require_at_least(key: str, value: float, least: float) -> None:
    """Raises a UserError if a config value is too small, or NaN.

    Args:
        key: The config key, for the message.
        value: Its value.
        least: The smallest value allowed.
    """
    if not value >= least:  # written this way round so that NaN is refused too
        raise UserError(f"{key}={value}, but it must be at least {least}.")


def require_at_most(key: str, value: int, most: int) -> None:
    """Refuses a `value` above `most`, in a message that names the config `key`."""
    if value > most:
        raise UserError(f"{key}={value}, but the limit is {most:,}. Lower it.")


def missing_extra(choice: str, extra: str) -> UserError:
    """The error to raise when an optional dependency is not installed.

    Args:
        choice: The config choice that needs it, such as `loader=dali`.
        extra: The pip extra that installs it.
    """
    # The packages themselves, since there may be no project folder to install from.
    declared = (
        line.partition(";")[::2]
        for name in metadata.packages_distributions().get("evenstep", ["evenstep"])
        for line in _requirements(name)
    )
    needed = [package.strip() for package, marker in declared if f"'{extra}'" in marker]
    what = sorted(set(needed)) or ["--editable", f".[{extra}]"]
    command = shlex.join([sys.executable, "-m", "pip", "install", *what])
    return UserError(f"{choice} needs the extra `{extra}`, which is not installed.\nRun: {command}")


def _requirements(distribution: str) -> list[str]:
    try:
        return metadata.requires(distribution) or []
    except metadata.PackageNotFoundError:  # a project of another name, installed from its folder
        return []
