"""Hydra's sweep grammar (`a=1,2`, `range`, `interval`), as plain values."""

import itertools
import math
from dataclasses import dataclass, replace

from hydra.core.override_parser.types import ChoiceSweep, Glob, IntervalSweep, RangeSweep

from evenstep.config.groups import groups
from evenstep.config.request import Request, key_of, parse
from evenstep.errors import UserError

_ALL_CHECKED = 8  # in a grid this small, every combination is checked


@dataclass(frozen=True)
class Interval:
    low: float
    high: float
    is_log: bool


def swept_values(text: str) -> Interval | range | list[str]:
    """What a search may pick for one override."""
    override = parse(text)
    sweep = override.value()
    if isinstance(sweep, IntervalSweep) and sweep.start is not None and sweep.end is not None:
        return Interval(sweep.start, sweep.end, "log" in sweep.tags)
    if isinstance(sweep, RangeSweep) and isinstance(values := sweep.range(), range) and values:
        return values
    if isinstance(sweep, ChoiceSweep | RangeSweep):
        return list(override.sweep_string_iterator())
    raise UserError(f"{text} cannot be searched. Use interval(a, b), range(a, b) or choice(a, b).")


def first_job(request: Request) -> Request:
    """One job of a sweep. An interval or a glob has no first value yet, and is left out."""
    overrides = []
    for text in request.overrides:
        override = parse(text)
        if not override.is_sweep_override():
            overrides.append(text)
        elif isinstance(override.value(), ChoiceSweep | RangeSweep):
            first = next(iter(override.sweep_string_iterator()))
            overrides.append(f"{text.partition('=')[0]}={first}")
    return replace(request, overrides=overrides, multirun=False)


def count_jobs(overrides: list[str]) -> int:
    """Of a grid, without listing them. A glob or an interval counts as one."""
    count = 1
    for text in overrides:
        sweep = parse(text).value()
        if isinstance(sweep, ChoiceSweep):
            count *= len(sweep.list)
        elif isinstance(sweep, RangeSweep) and sweep.step:
            count *= max(0, math.ceil(((sweep.stop or 0) - (sweep.start or 0)) / sweep.step))
    return count


def jobs_to_check(request: Request) -> tuple[list[Request], int]:
    """Jobs that between them have every choice and each range's ends, and the grid's size."""
    columns, ends = [], []
    for text in request.overrides:
        override, key = parse(text), text.partition("=")[0]
        if isinstance(sweep := override.value(), Glob):
            values = sweep.filter(sorted(groups(request.folders).get(key_of(text), ())))
        elif isinstance(sweep, ChoiceSweep | RangeSweep):
            values = list(override.sweep_string_iterator())
        else:
            values = []
        own = [f"{key}={value}" for value in values]
        if own or not override.is_sweep_override():  # Hydra itself refuses the rest
            columns.append(own or [text])
            ends.append([own[0], own[-1]] if isinstance(sweep, RangeSweep) else columns[-1])
    count = math.prod(map(len, columns))
    if count <= _ALL_CHECKED:
        rows = list(map(list, itertools.product(*columns)))
    else:
        rows = [[each[n % len(each)] for each in ends] for n in range(max(map(len, ends)))]
    return [replace(request, overrides=row, multirun=False) for row in rows], count
