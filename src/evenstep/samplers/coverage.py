"""Warnings for the plan: records that a run never reaches, or reaches far too often."""

import numpy as np

from evenstep.samplers.classes import Classes

_MANY_VISITS = 100
_TIMES_THE_AVERAGE = 3


def never_reached(missed: float, dataset_size: int, exact: bool = False) -> list[str]:
    if missed < (1 if exact else max(1, 0.01 * dataset_size)):
        return []
    about = "" if exact else "about "
    return [f"The run never reaches {about}{round(missed):,} of the {dataset_size:,} records."]


def repeated(what: str, visits: float, average: float) -> list[str]:
    if visits < max(_MANY_VISITS, _TIMES_THE_AVERAGE * average):
        return []
    return [f"{what} is seen about {visits:,.0f} times, against {average:,.1f} on average."]


def by_class(classes: Classes, draws: np.ndarray) -> list[str]:
    """Warnings for sampling with replacement, given the expected number of draws per class."""
    visits, size = draws / classes.sizes, len(classes.records)
    most = int(visits.argmax())
    what = f"Each of the {classes.sizes[most]:,} record(s) of class {classes.name(most)}"
    missed = float((classes.sizes * np.exp(-visits)).sum())
    return never_reached(missed, size) + repeated(what, visits[most], draws.sum() / size)
