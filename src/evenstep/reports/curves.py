"""A run's metrics, read one row at a time into memory that does not grow with them."""

import math
import statistics
from pathlib import Path
from typing import Any

from evenstep.tracking.metrics_file import each_row

AXES = ("records", "step", "epoch", "perf/seconds", "tokens", "flops")
_MOST_POINTS = 1000


class Curve:
    """A point is the axes of its last row, the sum of its rows' values, and their number."""

    def __init__(self) -> None:
        self.points: list[list[Any]] = []
        self.rows_per_point = 1
        self.last = math.nan

    def add(self, axes: list[Any], value: float | None) -> None:
        """None is how the file holds NaN and infinity."""
        self.last = math.nan if value is None else value
        if value is None or not math.isfinite(value):
            return
        points = self.points
        if len(points) == _MOST_POINTS and points[-1][2] == self.rows_per_point:
            pairs = zip(points[::2], points[1::2], strict=True)
            points[:] = [[b[0], a[1] + b[1], a[2] + b[2]] for a, b in pairs]
            self.rows_per_point *= 2
        if points and points[-1][2] < self.rows_per_point:
            points[-1] = [axes, points[-1][1] + value, points[-1][2] + 1]
        else:
            points.append([axes, value, 1])

    def median(self) -> float | None:
        return statistics.median(s / n for _, s, n in self.points) if self.points else None

    def drawn(self) -> list[list[Any]]:
        """Points of the axes, the mean, and the number of rows."""
        means = ((axes, float(f"{total / rows:.9g}"), rows) for axes, total, rows in self.points)
        return [[*axes, mean, rows] for axes, mean, rows in means if math.isfinite(mean)]


def read_curves(path: Path) -> tuple[dict[str, Curve], int | None]:
    """And the last row's step."""
    curves: dict[str, Curve] = {}
    step = None
    for row in each_row(path):
        axes = [row.pop(name, None) for name in AXES]
        step = axes[1]
        for name, value in row.items():
            if name not in curves:
                curves[name] = Curve()
            curves[name].add(axes, value)
    return {n: c for n, c in curves.items() if not n.endswith("/records")}, step
