"""Confidence intervals over seeds, and which settings can be told from the best.

A mean has Student's t interval. A difference has Games and Howell's, which needs no equal spreads,
and holds for all pairs of settings at once. So it holds for the setting that happened to lead too.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

CONFIDENCE = 0.95
Interval = tuple[float, float]
# `best` is ahead of every other. `leads` has the best mean, but some have too few runs to tell.
Mark = Literal["best", "tied", "leads", ""]


@dataclass(frozen=True)
class Standing:
    mark: Mark = ""
    difference: float | None = None  # its mean minus the leader's
    interval: Interval | None = None  # of that


def mean_interval(scores: Sequence[float]) -> Interval | None:
    if len(scores) < 2 or not all(map(math.isfinite, scores)):
        return None
    mean = statistics.fmean(scores)
    margin = _quantile(2, len(scores) - 1) * math.sqrt(_variance_of_mean(scores))
    return mean - margin, mean + margin


def standings(settings: Sequence[Sequence[float]], mode: str) -> list[Standing]:
    """From each setting's scores. One that has none, or a NaN, takes no part."""
    means = {
        number: statistics.fmean(scores)
        for number, scores in enumerate(settings)
        if scores and all(map(math.isfinite, scores))
    }
    found = [Standing()] * len(settings)
    if len(means) < 2:
        return found
    leader = (max if mode == "max" else min)(means, key=means.__getitem__)
    rivals = [number for number in means if number != leader]
    for number in rivals:
        difference = means[number] - means[leader]
        if (margin := _margin(settings[number], settings[leader], len(means))) is None:
            found[number] = Standing("", difference)
        else:
            interval = difference - margin, difference + margin
            found[number] = Standing(
                "tied" if abs(difference) <= margin else "", difference, interval
            )
    if any(found[number].mark == "tied" for number in rivals):
        found[leader] = Standing("tied")
    else:
        found[leader] = Standing("best" if all(found[n].interval for n in rivals) else "leads")
    return found


def _margin(ours: Sequence[float], theirs: Sequence[float], settings: int) -> float | None:
    if min(len(ours), len(theirs)) < 2:
        return None
    first, second = _variance_of_mean(ours), _variance_of_mean(theirs)
    if not (total := first + second):
        return 0.0
    freedom = 1 / (
        (first / total) ** 2 / (len(ours) - 1) + (second / total) ** 2 / (len(theirs) - 1)
    )
    if settings > 2:  # rounded down, since each new quantile takes a numerical integral
        freedom = math.floor(freedom * 10 + 1e-6) / 10
    return _quantile(settings, freedom) * math.sqrt(total)


def _variance_of_mean(scores: Sequence[float]) -> float:
    return statistics.variance(scores) / len(scores)


@cache
def _quantile(settings: int, freedom: float) -> float:
    """In standard errors. For two settings, the studentized range is Student's t."""
    from scipy import stats  # it takes a second, and a single run's page needs none

    if settings == 2:
        return float(stats.t.ppf((1 + CONFIDENCE) / 2, freedom))
    return float(stats.studentized_range.ppf(CONFIDENCE, settings, freedom)) / math.sqrt(2)
