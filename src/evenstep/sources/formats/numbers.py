"""Reads numbers as spreadsheets in different locales write them."""

import math
import re
import unicodedata

from evenstep.errors import UserError

# "1,000" means 1.0 in some locales and 1000 in others.
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
# Unambiguous thousands separators: 1,200.5 and 1.200,5 and 1 200.
_GROUPED = re.compile(
    r"[-+]?\d{1,3}(?:(?:(,)\d{3})+\.\d+|(?:(\.)\d{3})+,\d+|(?:([ '])\d{3})+(?:[.,]\d+)?)"
)


def read_number(text: str, place: str) -> float:
    """The finite number in a cell. `place` names its row in an error."""
    if _AMBIGUOUS.fullmatch(_plain(text)):
        raise UserError(f"{place}: {text} could be a decimal or thousands. Write it with a point.")
    if (number := parse_number(text)) is None or not math.isfinite(number):
        raise UserError(f"{place}: {text!r} is not a number. Write one, or remove the row.")
    return number


def read_weight(text: str, place: str) -> float:
    """The weight in a cell. `place` names its row in an error."""
    if (number := read_number(text, place)) < 0:
        raise UserError(f"{place}: the weight {text!r} is not a number of zero or above.")
    return number


def parse_number(text: str) -> float | None:
    """The number that a text spells, or None."""
    text = _plain(text)
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1] or grouped[2] or grouped[3], "")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return None


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("\u2212", "-")
