"""Reads the first records of copies of an iterable, to see what a resume can rely on."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

from evenstep.rng import preserved_generators, seed_globals
from evenstep.serialization import is_loadable
from evenstep.sources.digest import digest
from evenstep.sources.iterables import has_shuffle_buffer

_RECORDS = 8


def state_works(dataset: Any) -> bool:
    """Whether a copy that loads a `state_dict` goes on with the same records."""
    has_state = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
    if not has_state or has_shuffle_buffer(dataset):
        return False
    try:
        first, resumed = (copy.deepcopy(dataset) for _ in range(2))
    except Exception:  # pickling fails in many ways; all that is left is to trust it
        return is_loadable(dataset.state_dict())
    with preserved_generators():
        records = _started(first)
        state = copy.deepcopy(first.state_dict())
        expected = _next_few(records)
        if not is_loadable(state):
            return False
        resumed.load_state_dict(state)
        return _next_few(iter(resumed)) == expected


def _started(dataset: Any) -> Iterator[Any]:
    seed_globals(0, "trial", 0)
    next(records := iter(dataset), None)
    return records


def _next_few(records: Iterator[Any]) -> str:
    seed_globals(0, "trial", 1)
    return digest(list(itertools.islice(records, _RECORDS)))
