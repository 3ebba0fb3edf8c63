"""Runs side by side: a row for each run, and one for each setting over its seeds."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from evenstep.errors import UserError
from evenstep.reports.columns import REPEATS, Values, differing_keys, shown, with_code
from evenstep.reports.results import Result
from evenstep.sources.advice import listed
from evenstep.tracking.directions import known_mode
from evenstep.tracking.run_folder import RunFolder
from evenstep.tracking.saved_code import differing_files

ValuesOf = Callable[[RunFolder], Values]
Table = tuple[list[str], list[list[Any]]]


class Comparison:
    def __init__(self, folder: Path, results: list[Result], values_of: ValuesOf | None) -> None:
        self.folder = folder
        values = {each: found for each in results if (found := _values(each, values_of))}
        self.differing_files = differing_files(each.code for each in values.values())
        values = {each: with_code(own, self.differing_files) for each, own in values.items()}
        columns = [shown(key, [*values.values()]) for key in differing_keys([*values.values()])]
        self.keys = [heading for heading, _ in columns]
        self.cells = {each: [""] * len(columns) for each in results}
        self.cells |= {each: [cells[n] for _, cells in columns] for n, each in enumerate(values)}
        self.results = sorted(results, key=lambda each: list(map(_order, self.cells[each])))
        self.setting_keys = [key for key in self.keys if key not in REPEATS]
        groups = defaultdict(list)
        for each in self.results:
            own = ("" if cell == "null" else cell for cell in self._setting_cells(each))
            groups[tuple(own) if each in values else each].append(each)
        self.settings = list(groups.values())
        self.metrics = list(dict.fromkeys(name for each in self.results for name in each.curves))
        objectives = [each.objective for each in results if each.objective]
        self.stated_modes = dict(objectives)
        self.metric = statistics.mode(objectives or [("train/loss", "min")])[0]
        self.is_mixed = len(self.stated_modes) > 1

    def mode(self, metric: str) -> str | None:
        """A direction that is stated for a metric holds for it on every split."""
        alike = {name.rpartition("/")[2]: mode for name, mode in self.stated_modes.items()}
        stated = self.stated_modes.get(metric) or alike.get(metric.rpartition("/")[2])
        return stated or known_mode(metric)

    def direction(self, metric: str) -> str:
        words = {"max": "higher is better", "min": "lower is better"}
        return words.get(str(self.mode(metric)), "no direction is known")

    def label(self, result: Result, with_repeats: bool = True) -> str:
        keys = self.keys if with_repeats else self.setting_keys
        pairs = zip(keys, self.cells[result], strict=False)
        text = " ".join(f"{key}={cell}" for key, cell in pairs if cell)
        return text or (self.path_of(result) if with_repeats else self.folder.name)

    def path_of(self, result: Result) -> str:
        path = result.folder.path
        return path.name if path == self.folder else str(path.relative_to(self.folder))

    def runs(self, metric: str | None = None) -> Table:
        """Without a metric, each run has its own."""
        is_mixed, name = self.is_mixed and metric is None, metric or self.metric
        scores = ["metric", "best", "last"] if is_mixed else [f"best {name}", f"last {name}"]
        rows = []
        for each in self.results:
            own = metric or self._metric_of([each])
            row: list[Any] = [*self.cells[each], each.status, each.step, *[own][:is_mixed]]
            row += [self._best(each, own), each.last(own)]
            row += [each.median("perf/records_per_s"), each.median("perf/data_wait")]
            rows.append([*row, each.parameters, each.summary.get("flops"), self.path_of(each)])
        others = ["records/s", "data wait", "parameters", "flops", "folder"]
        return [*self.keys, "status", "step", *scores, *others], rows

    def summary(self, metric: str | None = None) -> Table:
        """The mean and the sample standard deviation over each setting's finished runs."""
        rows, bests = [], {}
        for number, group in enumerate(self.settings):
            own = metric or self._metric_of(group)
            done = [each for each in group if each.status == "finished"]
            tested = own.replace("val/", "test/", 1) if own.startswith("val/") else ""
            best = _mean_and_spread([self._best(each, own) for each in done])
            scores = [*best, *_mean_and_spread([each.last(own) for each in done])]
            scores += _mean_and_spread([each.last(tested) for each in done])
            counts = len(done), len(group) - len(done)
            rows.append(
                [*self._setting_cells(group[0]), *counts, own, *scores, group[0].parameters, ""]
            )
            if own == (metric or self.metric) and best[0] is not None and not math.isnan(best[0]):
                bests[number] = best[0] if self.mode(own) == "max" else -best[0]
        if len(bests) > 1 and self.mode(metric or self.metric) is not None:
            rows[max(bests, key=bests.__getitem__)][-1] = "best"
        scored = (
            f"{kind}: {what}" for kind in ("best", "last", "test") for what in ("mean", "std")
        )
        return [
            *self.setting_keys,
            "runs",
            "unfinished",
            "metric",
            *scored,
            "parameters",
            "mark",
        ], rows

    def notes(self) -> list[str]:
        if not self.differing_files:
            return []
        return [
            f"The runs' code differs in {listed(self.differing_files, 8)}, so they are kept apart "
            "by `code`. `evenstep report --pool-code` takes them as the same."
        ]

    def failures(self) -> list[str]:
        return [
            f"{self.label(each)}: {each.summary['error'].splitlines()[0]}"
            for each in self.results
            if each.summary.get("error")
        ]

    def _best(self, result: Result, metric: str) -> float | None:
        is_score = not (
            metric == "lr" or metric.startswith(("lr/", "perf/")) or "grad_norm" in metric
        )
        return result.best(metric) if is_score else None

    def _setting_cells(self, result: Result) -> list[str]:
        return self.cells[result][: len(self.setting_keys)]

    def _metric_of(self, group: list[Result]) -> str:
        return next((each.objective[0] for each in group if each.objective), self.metric)


def _values(result: Result, values_of: ValuesOf | None) -> Values | None:
    try:
        return values_of(result.folder) if values_of else Values()
    except UserError:
        return None


def _order(cell: str) -> tuple[float, str]:
    try:
        return float(cell), ""
    except ValueError:
        return math.inf, cell


def _mean_and_spread(scores: list[float | None]) -> list[float | None]:
    values = [each for each in scores if each is not None]
    if not values or any(map(math.isnan, values)):
        return [math.nan if values else None, None]
    return [statistics.mean(values), statistics.stdev(values) if len(values) > 1 else None]
