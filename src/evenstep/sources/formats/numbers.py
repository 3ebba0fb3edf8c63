"""Reads numbers as spreadsheets in different locales write them."""

import math
import re
import unicodedata

from evenstep.errors import UserError

# "1,000" and "1.000" mean 1.0 in some locales and 1000 in others.
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}([,.])\d{3}")
# Unambiguous thousands separators: 1,200.5 and 1.200,5 and 1 200.
_GROUPED = re.compile(
    r"[-+]?\d{1,3}(?:(?:(,)\d{3})+\.\d+|(?:(\.)\d{3})+,\d+|(?:([ '])\d{3})+(?:[.,]\d+)?)"
)


class NumberReader:
    """Reads the numbers of one table. Where others have a decimal comma, `2.000` is in doubt."""

    def __init__(self, has_decimal_comma: bool = False) -> None:
        """If the table is known to have decimal commas, `2,000` is not in doubt."""
        self._has_decimal_comma = self._is_known = has_decimal_comma
        self._doubtful: str | None = None

    def number(self, text: str, place: str) -> float:
        """The finite number in a cell. `place` names its row in an error."""
        plain, doubt = _plain(text), f"{place}: {text} could be a decimal or thousands."
        ambiguous = None if self._is_known and "," in plain else _AMBIGUOUS.fullmatch(plain)
        if ambiguous and ambiguous[1] == ",":
            raise UserError(f"{doubt} Write it with a point.")
        if (number := parse_number(text)) is None or not math.isfinite(number):
            raise UserError(f"{place}: {text!r} is not a number. Write one.")
        self._doubtful = self._doubtful or (doubt if ambiguous else None)
        self._has_decimal_comma |= plain.rfind(",") > plain.rfind(".")
        if self._doubtful and self._has_decimal_comma:
            raise UserError(f"{self._doubtful} Save the table without thousands separators.")
        return number

    def weight(self, text: str, place: str) -> float:
        """The weight in a cell. `place` names its row in an error."""
        if (number := self.number(text, place)) < 0:
            raise UserError(f"{place}: the weight {text!r} is not a number of zero or above.")
        return number


def shows_decimal_comma(text: str) -> bool:
    """Whether a number's comma cannot stand between thousands."""
    is_last = text.rfind(",") > text.rfind(".")
    return is_last and not _AMBIGUOUS.fullmatch(_plain(text)) and parse_number(text) is not None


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
