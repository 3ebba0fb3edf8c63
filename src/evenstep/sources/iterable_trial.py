"""Reads the first records of copies of an iterable, to see what a resume can rely on."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from evenstep.rng import preserved_generators, seed_globals
from evenstep.serialization import is_loadable
from evenstep.sources.digest import digest
from evenstep.sources.iterables import has_shuffle_buffer

_RECORDS = 8


class Trial(NamedTuple):
    repeats: bool  # two copies give the same records
    state_works: bool  # a copy that loads a `state_dict` goes on with the same records


def try_out(dataset: Any) -> Trial:
    has_state = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
    has_state = has_state and not has_shuffle_buffer(dataset)
    try:
        first, second, resumed = (copy.deepcopy(dataset) for _ in range(3))
    except Exception:  # pickling fails in many ways; all that is left is to trust it
        return Trial(True, has_state and is_loadable(dataset.state_dict()))
    with preserved_generators():
        records = _started(first)
        state = copy.deepcopy(first.state_dict()) if has_state else None
        expected = _next_few(records)
        if has_state and is_loadable(state):
            resumed.load_state_dict(state)
            if _next_few(iter(resumed)) == expected:
                return Trial(True, True)
        return Trial(_next_few(_started(second)) == expected, False)


def _started(dataset: Any) -> Iterator[Any]:
    seed_globals(0, "trial", 0)
    next(records := iter(dataset), None)
    return records


def _next_few(records: Iterator[Any]) -> str:
    seed_globals(0, "trial", 1)
    return digest(list(itertools.islice(records, _RECORDS)))
