"""The keys that tell runs apart, from their saved configs."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from evenstep.tracking.saved_code import Digests

REPEATS = ("seed", "dataset.fold")  # runs that differ only in these are one setting
DATA = "data"  # a digest of what the files held, which older runs lack
CODE = "code"  # a digest of the files in which the runs' code differs
_TARGET = "._target_"


@dataclass(frozen=True)
class Values:
    """A run's config, with dotted keys."""

    saved: dict[str, Any] = field(default_factory=dict)
    defining: tuple[str, ...] = ()  # the keys that say what the experiment is
    others: tuple[str, ...] = ()  # those that say how it was run, such as the loader's
    default: Callable[[str], Any] = lambda _key: None  # for a key that is newer than the run
    code: Digests = field(default_factory=dict)

    def text(self, key: str) -> str:
        """Equal values have the same text. It is empty for another class's argument."""
        value = self.saved.get(key, self.default(key))
        if value in (None, {}, []):
            return "null" if key in self.saved else ""
        if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
            value = int(value)
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    def compared(self, key: str) -> str:
        return self.text(key) or "null"


def with_code(run: Values, files: list[str]) -> Values:
    """Its version of those files becomes one more key that defines it."""
    versions = " ".join(run.code[path] for path in files if path in run.code)
    digest = hashlib.sha256(versions.encode()).hexdigest()[:6] if versions else None
    return replace(run, saved=run.saved | {CODE: digest}, defining=(*run.defining, CODE))


def differing_keys(runs: list[Values]) -> list[str]:
    keys = _differing(runs, [key for run in runs for key in run.defining])
    # How a run was carried out counts only if nothing else sets two apart, as in loader=a,b.
    twins = defaultdict(list)
    for run in runs:
        twins[tuple(map(run.compared, keys))].append(run)
    for group in twins.values():
        keys += _differing(group, [key for run in group for key in run.others])
    keys = list(dict.fromkeys(keys))
    keys += [DATA] if _has_data_changed(runs, keys) else []
    kept = [key for key in keys if not _goes_with_a_class(key, keys, runs)]
    return sorted(kept, key=lambda key: key in REPEATS)


def other_differing_keys(runs: list[Values], columns: list[str]) -> list[str]:
    """Those that get no column: how a run was carried out, and one class's own arguments."""
    differing = _differing(runs, [key for run in runs for key in (*run.defining, *run.others)])
    return [key for key in differing if key not in columns]


def shown(key: str, runs: list[Values]) -> tuple[str, list[str]]:
    """A column's heading and cells. A class is given without its module, if that is enough."""
    cells = [run.text(key) for run in runs]
    short = [each.rpartition(".")[2] for each in cells]
    is_enough = key.endswith(_TARGET) and len(set(short)) == len(set(cells))
    return key.removesuffix(_TARGET), short if is_enough else cells


def _has_data_changed(runs: list[Values], keys: list[str]) -> bool:
    """Whether runs that name the same data have read different things."""
    naming = [key for key in keys if key.startswith("dataset.") and key not in REPEATS]
    known = {(*map(run.compared, naming), run.saved[DATA]) for run in runs if run.saved.get(DATA)}
    return len(known) > len({each[:-1] for each in known})


def _differing(runs: list[Values], keys: list[str]) -> list[str]:
    return [key for key in dict.fromkeys(keys) if len({run.compared(key) for run in runs}) > 1]


def _goes_with_a_class(key: str, keys: list[str], runs: list[Values]) -> bool:
    """Whether it is an argument that only some classes have, and is the same for each class."""
    if all(key in run.saved for run in runs):
        return False
    for target in keys:
        if (
            target != key
            and target.endswith(_TARGET)
            and key.startswith(target[: 1 - len(_TARGET)])
        ):
            pairs = {(run.compared(target), run.compared(key)) for run in runs}
            if len(pairs) == len(dict(pairs)):
                return True
    return False
