"""What the readers share to tell splits by name, and to word their notes and advice."""

import glob
import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from evenstep.errors import UserError
from evenstep.sources.image_files import SPLIT_NAMES, split_named
from evenstep.stores.url import is_url

SplitSources = dict[str, str | list[str] | None]

# Names of data that is not for training, but that do not say whether it is `val` or `test`.
HELD_OUT = "held out"
_HELD_OUT_WORDS = re.compile(
    r"eval|evaluation|holdout|heldout|minival|(eval|val|valid|validation|dev|test)(set|data)|test[ab]"
)


def split_of_word(word: str) -> str | None:
    """The split that a word stands for, `HELD_OUT`, or None."""
    if word.lower() in ("trainset", "traindata"):
        return "train"
    return split_named(word) or (HELD_OUT if _HELD_OUT_WORDS.fullmatch(word.lower()) else None)


def words_of(name: str) -> list[str]:
    """The words of a name, in lower case."""
    joined = re.sub(r"(h[oe]ld)[-_ ]out", r"\1out", name.lower())
    return re.findall(r"[a-z]+", joined)


def split_in(name: str) -> str | None:
    """The first split that a word of the name stands for, as in `seg_train`."""
    return next(filter(None, map(split_of_word, words_of(name))), None)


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


def listed(names: Iterable[object], most: int = 4) -> str:
    """The first few names, and how many more there are."""
    texts = list(map(str, names))
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + more


def setting(key: str, value: Any) -> str:
    """A config override, quoted so that it can be pasted into a shell."""
    return shlex.quote(f"{key}={_written(value)}")


def _written(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{name}:{_written(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_written, value)) + "]"
    text = str(value)
    is_plain = re.fullmatch(r"[A-Za-z_/*][\w/.*-]*", text, re.ASCII)
    is_keyword = text.lower() in ("null", "true", "false", "inf", "nan")
    return text if is_plain and not is_keyword else '"' + text.replace('"', '\\"') + '"'


def glob_in(folder: Path, pattern: str, recursive: bool = False) -> list[str]:
    """The names that match, in order. Unlike `Path.glob`, it takes an absolute pattern too."""
    if is_url(folder):
        return sorted(str(each.relative_to(folder)) for each in folder.glob(pattern))
    return sorted(glob.glob(pattern, root_dir=folder, recursive=recursive))  # noqa: PTH207
