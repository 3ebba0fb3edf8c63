"""`evenstep check`: reads the whole dataset, and says what is wrong with it."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tqdm import tqdm

from evenstep.config.factory import Factory
from evenstep.errors import UserError
from evenstep.loaders.feed import usable_cores
from evenstep.reports.tables import aligned
from evenstep.rng import seed_globals
from evenstep.sources.buckets import without_buckets
from evenstep.sources.digest import digest
from evenstep.sources.image_files import ImageFiles
from evenstep.sources.images import input_of
from evenstep.sources.kinds import is_iterable, length_of, unwrapped
from evenstep.sources.labels import classes_of, targets_of
from evenstep.sources.parts import name_of
from evenstep.thread_pools import pool_for_torch

_MAX_ITERABLE_RECORDS = 1_000_000  # it may be endless


@dataclass
class _Findings:
    dataset: Any
    records: int = 0
    inputs: dict[str, int] = field(default_factory=dict)  # the first record with each digest
    unreadable: list[str] = field(default_factory=list)

    def name(self, record: int) -> str:
        return name_of(self.dataset, record) or f"record {record}"


def check_data(factory: Factory) -> int:
    """Prints the class counts and the problems, and returns the number of problems."""
    splits = {"train": without_buckets(factory.splits.train), "val": factory.splits.val}
    splits["test"] = factory.dataset("test")
    found = {name: _read(name, dataset) for name, dataset in splits.items() if dataset is not None}
    print(_class_counts(found))
    for note in factory.splits.notes:
        print(f"Note: {note}")

    problems = [f"{name}: {each}" for name, split in found.items() for each in split.unreadable]
    for (first, earlier), (second, later) in itertools.combinations(found.items(), 2):
        shared = [content for content in later.inputs if content in earlier.inputs]
        if shared:
            print(f"{len(shared):,} input(s) of {second} are in {first} too.")
        problems += [
            f"In both {first} and {second}: {earlier.name(earlier.inputs[content])} and "
            f"{later.name(later.inputs[content])}"
            for content in shared
        ]
    print("\n".join([*problems, f"{len(problems):,} problem(s)." if problems else "No problems."]))
    return len(problems)


def _read(split: str, dataset: Any) -> _Findings:
    found = _Findings(dataset)
    results = _iterated(dataset) if is_iterable(dataset) else _indexed(dataset)
    for result in tqdm(results, split, length_of(dataset), leave=False, disable=None):
        if isinstance(result, Exception):
            cause = f"{found.name(found.records)} raised {result!r}"
            is_named = isinstance(result, UserError)
            found.unreadable.append(str(result).partition("\n")[0] if is_named else cause)
        else:
            found.inputs.setdefault(result, found.records)
        found.records += 1
    if is_iterable(dataset) and found.records == _MAX_ITERABLE_RECORDS:
        print(f"Note: Only the first {found.records:,} records of {split} were read.")
    return found


def _indexed(dataset: Any) -> Iterator[str | Exception]:
    def read(record: int) -> str | Exception:
        seed_globals(0, "check", 0)  # so that two copies of a record draw alike
        try:
            return _digest(dataset[record])
        except Exception as error:
            return error

    if not isinstance(unwrapped(dataset)[0], ImageFiles):  # other datasets may not be thread-safe
        yield from map(read, range(len(dataset)))
        return
    with pool_for_torch(usable_cores()) as pool:
        for start in range(0, len(dataset), 256):
            yield from pool.map(read, range(start, min(start + 256, len(dataset))))


def _iterated(dataset: Any) -> Iterator[str | Exception]:
    try:
        yield from map(_digest, itertools.islice(dataset, _MAX_ITERABLE_RECORDS))
    except Exception as error:
        yield error


def _digest(item: Any) -> str:
    try:
        return digest(input_of(item))  # the same image under another label is still the same
    except UserError:
        return digest(item)


def _class_counts(found: dict[str, _Findings]) -> str:
    counts = {
        name: Counter(np.asarray(targets).tolist())
        for name, split in found.items()
        if (targets := targets_of(split.dataset)) is not None
    }
    names = dict(enumerate(classes_of(found["train"].dataset) or ()))
    labels = sorted(
        {*names, *itertools.chain(*counts.values())}, key=lambda each: (type(each) is str, each)
    )
    rows = [
        [names.get(label, str(label)), *(counts[s][label] if s in counts else "" for s in found)]
        for label in labels
    ]
    return aligned(["class", *found], [*rows, ["all", *(s.records for s in found.values())]])
