"""What makes two configs the same experiment. Resume, fork, sweeps and reports all ask here."""

import functools
import hashlib
import json
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from evenstep.config.keys import ALWAYS, KEYS
from evenstep.config.trees import Config, flatten
from evenstep.names import is_under
from evenstep.secret_values import may_stand_for

NEUTRAL: dict[str, Any] = {key.name: key.before for key in KEYS if key.before is not ALWAYS}
FREE_AT_RESUME = tuple(key.name for key in KEYS if key.resume == "free")
NOTED_AT_RESUME = tuple(key.name for key in KEYS if key.resume == "noted")
NOT_IN_A_DIGEST = tuple(key.name for key in KEYS if key.sweep == "unhashed")
NOT_IN_A_JOB = tuple(key.name for key in KEYS if key.sweep != "counts")

# A change to one of these gives a finished run more to do.
EXTENDS_A_RUN = ("schedule.length", "best.patience")

# A fork keeps its parent's optimizer state, and its place in an iterable, unless these change.
DEFINES_THE_OPTIMIZER = ("optimizer._target_", "optimizers", "param_groups", "task._target_")
DEFINES_THE_STREAM = ("dataset", "sampler", "seed")

# A search is the same search under other values of these.
NOT_IN_A_SEARCH = ("hydra", "logger", "search", "launch", "accept")
# Raise it when `migrate.py` starts to change what a saved config says. An earlier job's folder is
# then found by its migrated config alone, and one that now means another experiment is left alone.
_MEANING = 2

Differences = dict[str, tuple[Any, Any]]  # by key: the old value and the new one


def job_digest(written: Config, resolve: Callable[[str], Any], varied: tuple[str, ...] = ()) -> str:
    """Names a sweep's job. `written` is its config before interpolation, and `resolve` a key's."""
    flat = flatten(written).items()
    counted = {k: v for k, v in flat if is_under(k, varied) or not is_under(k, NOT_IN_A_DIGEST)}
    text = json.dumps([_MEANING, _canonical(counted, resolve)], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def differences(
    old: Config, new: Config, old_links: Mapping[str, str], new_links: Mapping[str, str]
) -> Differences:
    """The keys that differ. One that only repeats another key (a link) is not listed again."""
    before, after = (_canonical(flat, flat.__getitem__) for flat in (flatten(old), flatten(new)))
    shared = tuple(key for key, link in old_links.items() if link == new_links.get(key))
    added = tuple(key for key in new_links if _is_new(key, before))
    return {
        key: (before.get(key, NEUTRAL.get(key)), after.get(key, NEUTRAL.get(key)))
        for key in before | after
        if not _is_same_value(before.get(key), after.get(key))
        if not is_under(key, shared + added)
    }


def refused_at_resume(changes: Differences, config: Config) -> Differences:
    """Of the changes that are not free. Under `exact`, the cut of a batch defines the result."""
    noted = (key for key in NOTED_AT_RESUME if key != "micro_batch_size" or not config.get("exact"))
    return without(changes, tuple(noted))


def is_same_job(changes: Differences, varied: tuple[str, ...]) -> bool:
    return not without(changes, NOT_IN_A_JOB) and not touches(changes, varied)


def defining_values(config: Config, links: Mapping[str, str]) -> Config:
    """The keys that say what an experiment is. A report averages only runs that agree in them."""
    flat = flatten(config)
    return {
        key: value
        for key, value in _canonical(flat, flat.__getitem__).items()
        if not is_under(key, tuple(links))
        and not is_under(key, FREE_AT_RESUME)
        and not _is_same_value(value, None)
    }


def neutral_value(key: str) -> Any:
    return NEUTRAL.get(_added(key) or "")


def without(changes: Differences, keys: tuple[str, ...]) -> Differences:
    return {key: values for key, values in changes.items() if not is_under(key, keys)}


def touches(changes: Differences, keys: tuple[str, ...]) -> bool:
    return any(is_under(key, keys) for key in changes)


def with_added_keys(saved: Config, defaults: Config, prefix: str = "") -> Config:
    """A saved config, with the keys that `defaults` has gained since, at their neutral values."""
    filled = dict(saved)
    if "_target_" in defaults and saved.get("_target_") != defaults["_target_"]:
        return filled  # these are another class's arguments
    for name, default in defaults.items():
        if (pattern := _added(f"{prefix}{name}")) is not None:
            is_link = isinstance(default, str) and default.startswith("${")
            filled.setdefault(name, default if is_link else NEUTRAL[pattern])
        elif isinstance(default, dict) and isinstance(own := saved.get(name, {}), dict):
            if inner := with_added_keys(own, default, f"{prefix}{name}."):
                filled[name] = inner
    return filled


def _is_new(key: str, flat: Config) -> bool:
    return _added(key) is not None and not any(is_under(each, (key,)) for each in flat)


def _added(key: str) -> str | None:
    """The entry of `NEUTRAL` that stands for the key."""
    return _matching(key, tuple(NEUTRAL))


@functools.cache
def _matching(key: str, patterns: tuple[str, ...]) -> str | None:
    return next((each for each in patterns if fnmatchcase(key, each)), None)


def _canonical(flat: Config, resolve: Callable[[str], Any]) -> Config:
    def is_neutral(key: str) -> bool:
        return (pattern := _added(key)) is not None and resolve(key) == NEUTRAL[pattern]

    return {key: value for key, value in flat.items() if not is_neutral(key)}


def _is_same_value(old: Any, new: Any) -> bool:
    """Absent, null and empty are alike, but 0 and false are values. No secret is compared."""
    if may_stand_for(old, new) or may_stand_for(new, old):
        return True
    return (old or None) == (new or None) and (old == 0) == (new == 0)
