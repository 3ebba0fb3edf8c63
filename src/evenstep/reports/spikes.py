"""The steps whose own loss stands out from those just before."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from evenstep.tracking.losses import Losses

_BEFORE = 30  # the steps that one is compared with
_DEVIATIONS = 8
_MOST_SPIKES, _MOST_WINDOWS = 10, 50_000


class Spike(NamedTuple):
    name: str
    step: int  # the first, if several in a row stand out
    loss: float  # their highest
    usual: float

    def __str__(self) -> str:
        return f"step {self.step}: {self.name} {self.loss:.4g}, after about {self.usual:.4g}"


def find_spikes(losses: Losses) -> list[Spike]:
    """The tallest few, in the order of their steps."""
    found = []
    for name, column in losses.columns.items():
        steps = np.flatnonzero(~np.isnan(column))
        if len(values := column[steps]) <= _BEFORE:
            continue
        usual, spread = _usual_and_spread(values)
        heights = (values[_BEFORE:] - usual) / spread
        high = np.flatnonzero(heights > _DEVIATIONS)
        for run in np.split(high, np.flatnonzero(np.diff(high) > 1) + 1) if len(high) else ():
            step, loss = steps[run[0] + _BEFORE] + losses.first_step, values[run + _BEFORE].max()
            spike = Spike(name, int(step), float(loss), float(usual[run[0]]))
            found.append((heights[run].max(), spike))
    return sorted((spike for _, spike in sorted(found)[-_MOST_SPIKES:]), key=lambda s: s.step)


def _usual_and_spread(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each step after the first few. Quantiles are not moved by an earlier spike."""
    stride = -(-len(values) // _MOST_WINDOWS)
    finite = np.minimum(values, np.finfo(np.float32).max)
    windows = sliding_window_view(finite[:-1], _BEFORE)[::stride]
    median, upper = np.quantile(windows, [0.5, 0.9], axis=1)
    # A loss near 0 jumps with each hard record, which is no spike beside where the run began.
    least = np.maximum(np.abs(median), abs(np.median(finite[:_BEFORE]))) / 100
    spread = np.maximum((upper - median) / 1.28, least + 1e-12)  # a normal's standard deviation
    # So few steps may be calm by chance, so those before them count too.
    spread = np.maximum(spread, spread[(np.arange(len(spread)) - _BEFORE // stride).clip(0)])
    usual, spread = (each.repeat(stride)[: len(values) - _BEFORE] for each in (median, spread))
    return usual, spread
