"""Turns the labels that files spell out into classes, sets of classes or numbers."""

import ast
import re
from collections.abc import Sequence
from contextlib import suppress

from evenstep.errors import UserError
from evenstep.sources.advice import listed, setting
from evenstep.sources.formats.numbers import parse_number

_SEPARATORS = "|;,"
_FEW_CLASSES, _MANY_CLASSES = 10, 100


def in_natural_order(labels: list[str]) -> list[str]:
    """Sorts labels, numerically if all are numbers, so that label 10 comes after label 9."""
    if all(re.fullmatch(r"[0-9]+", label) for label in labels):
        return sorted(labels, key=lambda label: (int(label), label))
    return sorted(labels)


def look_continuous(labels: Sequence[str], records: int) -> bool:
    """Whether the distinct labels of so many records are more like measurements than classes."""
    numbers = [number for label in labels if (number := parse_number(label)) is not None]
    if len(numbers) < max(0.9 * len(labels), 3):  # the rest may stand for missing values
        return False
    mostly_differ = len(labels) > records / 2
    if not all(number.is_integer() for number in numbers if number == number):
        return mostly_differ or len(labels) > _FEW_CLASSES
    # Whole numbers that count up from 0 or 1 are class numbers, however many there are.
    has_gaps = max(numbers) - min(numbers) >= 2 * len(numbers)
    return len(labels) > _MANY_CLASSES and mostly_differ and has_gaps


def doubts_about_classes(labels: Sequence[str], records: int, where: str) -> list[str]:
    """Refuses a column that is unlikely to hold classes, and returns notes on lesser doubts.

    Args:
        labels: The column's distinct cells in the training split.
        records: The size of that split.
        where: Names the column in messages.
    """
    as_classes = f"If they are {len(labels):,} classes, set dataset.label_type=class."
    as_numbers = "dataset.label_type=number task=regression"
    as_sets = "dataset.label_type=multi_label task=multi_label"
    if look_continuous(labels, records):
        raise UserError(
            f"{where} looks continuous: {listed(labels)}.\n"
            f"To predict the number, set {as_numbers}. {as_classes}"
        )
    joined = next((s for s in _SEPARATORS if _are_combinations(labels, s)), None)
    if joined or all(_as_list(label) is not None for label in labels):
        example = next(label for label in labels if (joined or "[") in label)
        raise UserError(
            f"{where} seems to hold several labels in a cell, such as {example!r}.\n"
            f"To predict each, set {as_sets}. {as_classes}"
        )
    read = f"{where} is read as {len(labels):,} classes."
    if _are_combinations(labels, " "):
        return [f"{read} If each word is a label, set {as_sets}."]
    if all(parse_number(label) is not None for label in labels):
        counts_up = set(labels) == set(map(str, range(len(labels))))
        if len(labels) > (_MANY_CLASSES if counts_up else _FEW_CLASSES):
            return [f"{read} If it holds amounts, set {as_numbers}."]
    return []


def items_in(cell: str) -> list[str]:
    """The items of a list such as `[0.5, 2]`, or else the cell itself."""
    return _as_list(cell) or [cell]


def flag_in(cell: str, place: str) -> float:
    """1 or 0, from a column that says whether a record has one label. `place` names its row."""
    flag = {"true": 1, "yes": 1, "false": 0, "no": 0}.get(cell.lower(), parse_number(cell))
    if flag is None or flag not in (0, 1):
        raise UserError(f"{place}: {cell!r} is neither 0 nor 1. Write one of them.")
    return flag


def label_sets(
    cells: Sequence[str], separator: str | None, where: str
) -> tuple[list[list[str]], list[str]]:
    """The labels in each cell, and a note if their separator was a choice.

    Args:
        cells: The column's distinct cells.
        separator: What stands between labels. None looks for `|`, `;` or `,`.
        where: Names the column in messages.
    """
    lists, notes = list(map(_as_list, cells)), []
    plain = [cell for cell, each in zip(cells, lists, strict=True) if each is None]
    if not separator:
        found = [s for s in _SEPARATORS if any(s in cell for cell in plain)]
        if len(found) > 1 or (not found and any(" " in cell for cell in plain)):
            choices = (setting("dataset.label_separator", s) for s in found or " |")
            raise UserError(
                f"{where} does not show what separates its labels.\nSet {' or '.join(choices)}."
            )
        separator = found[0] if found else "|"
        notes = [f"{where} is split into labels at {separator!r}."] if found else []
    if repeats := next((each for each in lists if each and len(set(each)) < len(each)), None):
        raise UserError(
            f"{where} repeats a label in the list {listed(repeats)}.\nList each label once or, "
            "if the lists hold a 0 or 1 for each class, set dataset.label_type=number."
        )
    return [
        _parts(cell, separator) if each is None else each
        for cell, each in zip(cells, lists, strict=True)
    ], notes


def _as_list(cell: str) -> list[str] | None:
    """The items of a list as JSON or pandas writes it."""
    if cell.startswith("[") and cell.endswith("]"):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return [str(each) for each in ast.literal_eval(cell)]
    return None


def _parts(cell: str, separator: str) -> list[str]:
    return [part.strip() for part in cell.split(separator) if part.strip()]


def _are_combinations(labels: Sequence[str], separator: str) -> bool:
    """Whether labels are made of fewer parts than there are labels, or of other labels."""
    parts = [_parts(label, separator) for label in labels]
    several, alone = [each for each in parts if len(each) > 1], set(labels)
    if not several:
        return False
    if len(set(map(len, parts))) > 1 and len(set().union(*parts)) < len(labels):
        return True
    # Commas and spaces are common within one name, as in `shirt, long`, so they need more proof.
    enough = all if separator in ", " else any
    return sum(enough(part in alone for part in each) for each in several) > len(several) / 2
