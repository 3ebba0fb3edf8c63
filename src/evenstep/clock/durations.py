"""A duration is a number with its unit: `3epochs`, `500batches`, `50_000records`, `5%`."""

import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated

from evenstep.errors import UserError

# Marks an argument whose value `parse_duration` checks, with a better message than a type check.
DurationText = Annotated[str, "duration"]

_UNITS = {
    "epoch": "epochs",
    "epochs": "epochs",
    "batch": "batches",
    "batches": "batches",
    "record": "records",
    "records": "records",
    "token": "tokens",
    "tokens": "tokens",
    "%": "%",
}
_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400}
_NUMBER_AND_UNIT = re.compile(r"([-+]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?)\s*([a-z%]*)")


@dataclass(frozen=True)
class Duration:
    """A parsed duration, as `parse_duration` returns it.

    Args:
        amount: The number, as an exact fraction.
        unit: `epochs`, `batches`, `records`, `tokens` or `%`.
        key: The config key that it came from, for error messages.
        text: The value as the user wrote it.
    """

    amount: Fraction
    unit: str
    key: str
    text: str

    def __str__(self) -> str:
        return f"{self.key}={self.text}"


def wall_seconds(key: str, value: object) -> float | None:
    """The seconds in `30minutes` or `2hours`, or None if the value is not wall time."""
    match = _NUMBER_AND_UNIT.fullmatch(str(value).strip().lower())
    if match is None or (unit := _SECONDS.get(match[2].removesuffix("s"))) is None:
        return None
    if (amount := float(match[1])) <= 0:
        raise UserError(f"{key}={value}, but a duration must be above zero.")
    return amount * unit


def wall_time(key: str, value: object) -> float | None:
    """The seconds of a key that takes only wall time, or null."""
    if value is not None and wall_seconds(key, value) is None:
        raise UserError(f"{key}={value} is not wall time. Write it as 90minutes or 4hours.")
    return wall_seconds(key, value)


def parse_duration(key: str, value: object) -> Duration:
    """Parses the value of the config key `key`. Refuses wall time and numbers without a unit."""
    text = "null" if value is None else str(value).strip()
    if wall_seconds(key, text):
        raise UserError(
            f"{key}={text} is wall time, which would make the run depend on the machine.\n"
            "Write it in epochs, batches or records. To stop on time, set launch.time_limit."
        )
    match = _NUMBER_AND_UNIT.fullmatch(text.lower())
    if match is None or (match[2] and match[2] not in _UNITS):
        raise UserError(
            f"{key}={text} is not a duration.\n"
            "Write a number and its unit: 3epochs, 500batches, 50_000records or 5% (of the run)."
        )
    amount = Fraction(match[1].replace("_", ""))
    if amount <= 0:
        raise UserError(
            f"{key}={text}, but a duration must be above zero.\n"
            "To switch an event off write never, and for no warm-up write null."
        )
    if not match[2]:
        raise UserError(
            f"{key}={text} has no unit.\nWrite {text}epochs, {text}batches or {text}records."
        )
    unit = _UNITS[match[2]]
    if unit == "%" and amount > 100:
        raise UserError(f"{key}={text} is more than the whole run. Write at most 100%.")
    if unit in ("batches", "records", "tokens") and amount.denominator != 1:
        raise UserError(f"{key}={text}, but {unit} are counted in whole numbers.")
    return Duration(amount, unit, key, text)
