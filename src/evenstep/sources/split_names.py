"""Which split a folder, a file or a row belongs to. Every reader asks here."""

import re
from collections.abc import Iterable, Mapping, Sequence

from evenstep.errors import UserError
from evenstep.refusals import refuse
from evenstep.sources.advice import listed, setting

SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}
SPLITS = list(SPLIT_NAMES)
# Names of data that is not for training, but that do not say whether it is `val` or `test`.
HELD_OUT = "held out"
_HELD_OUT_WORDS = re.compile(
    r"eval|evaluation|holdout|heldout|minival|(eval|val|valid|validation|dev|test)(set|data)|test[ab]"
)

SplitSources = dict[str, str | list[str] | None]  # the value of `dataset.splits`


def split_named(name: str) -> str | None:
    return next((split for split, names in SPLIT_NAMES.items() if name.lower() in names), None)


def split_of_word(word: str) -> str | None:
    """The split that a word stands for, `HELD_OUT`, or None."""
    if word.lower() in ("trainset", "traindata"):
        return "train"
    return split_named(word) or (HELD_OUT if _HELD_OUT_WORDS.fullmatch(word.lower()) else None)


def split_in(name: str) -> str | None:
    """The first split that a word of the name stands for, as in `seg_train`."""
    return next(filter(None, map(split_of_word, _words_of(name))), None)


def splits_of(names: Sequence[str], by_words: bool) -> list[str | None]:
    """Each name's split, or None. Held-out data is for validation if nothing else is.

    Args:
        names: Of the folders or files that a dataset's root holds.
        by_words: Whether one word of a name is enough, as in `cats-train-007.tar`.
    """
    found = _by_words(names) if by_words else list(map(split_of_word, names))
    is_for_val = "val" not in found
    return [("val" if is_for_val else HELD_OUT) if each == HELD_OUT else each for each in found]


def refuse_left_out(names: Iterable[object], example: Mapping[str, object]) -> None:
    """For sources of data that `splits_of` found no split for."""
    if names := list(names):
        refuse(
            "files",
            f"{listed(names)} would be in no split, and so be left out.\n"
            f"Name what each split is read from, as in {setting('dataset.splits', example)}",
        )


def checked_splits(splits: SplitSources) -> dict[str, list[str]]:
    """The value of `dataset.splits`, with a list for each split that it gives."""
    given = {k: [v] if isinstance(v, str) else list(v) for k, v in splits.items() if v}
    if "train" not in given or not given.keys() <= SPLIT_NAMES.keys():
        raise UserError(
            f"dataset.splits names {listed(given) or 'nothing'}.\n"
            "It must name train, and may name val and test."
        )
    return given


def refuse_overlap(sources: Mapping[str, Iterable[object]]) -> None:
    """Raises if `dataset.splits` gives the same source twice."""
    owners: dict[object, str] = {}
    for split, each in ((split, each) for split, group in sources.items() for each in group):
        if each in owners:
            raise UserError(
                f"dataset.splits puts {each} in {owners[each]} and again in {split}. Name it once."
            )
        owners[each] = split


def split_of_cell(cell: object, place: str) -> str:
    """The split of a row, from its cell in the split column. `place` names the row."""
    if (split := split_of_word(str(cell).strip())) is None:
        raise UserError(
            f"{place}: the split {cell!r} is not train, val or test.\nWrite one of them or, if "
            "the column means something else, set dataset.split_column=false."
        )
    return "val" if split == HELD_OUT else split


class UnreadColumns:
    """Watches a table's other columns, for one that holds nothing but the names of splits."""

    def __init__(self, headings: Iterable[str]) -> None:
        self._found: dict[str, set[str | None]] = {heading: set() for heading in headings}

    def add(self, row: Mapping[str, object]) -> None:
        for heading in [each for each in self._found if row.get(each) not in (None, "")]:
            cell = row[heading]
            self._found[heading].add(split_of_word(cell) if isinstance(cell, str) else None)
            if None in self._found[heading]:
                del self._found[heading]

    def check(self, table: object) -> None:
        for heading in (each for each, found in self._found.items() if len(found) > 1):
            raise UserError(
                f"the column `{heading}` of {table} seems to give each row's split.\n"
                f"To follow it, set {setting('dataset.split_column', heading)}. "
                "To ignore it, set dataset.split_column=false."
            )


def _words_of(name: str) -> list[str]:
    joined = re.sub(r"(h[oe]ld)[-_ ]out", r"\1out", name.lower())
    return re.findall(r"[a-z]+", joined)


def _by_words(names: Sequence[str]) -> list[str | None]:
    words = list(map(_words_of, names))
    # A word in every name, such as the dataset's own, does not tell them apart.
    shared = set.intersection(*map(set, words)) if words else set()
    found = []
    for name, own in zip(names, words, strict=True):
        telling = [word for word in own if word not in shared and split_of_word(word)] or own
        named = list(dict.fromkeys(filter(None, map(split_of_word, telling))))
        if len(named) > 1 and "train" in named and named[0] not in ("val", "test"):
            raise UserError(
                f"{name} is named both as train and as not.\n"
                "Name each split's files, as in 'dataset.splits={train:train-*,val:val-*}'."
            )
        plain = filter(None, map(split_named, telling))
        found.append(next(plain, named[0] if named else None))
    return found
