"""Runs side by side: what tells them apart, which are one setting, and a row for each."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from evenstep.errors import UserError
from evenstep.reports.columns import (
    REPEATS,
    Values,
    differing_keys,
    other_differing_keys,
    shown,
    with_code,
)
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
        keys = differing_keys([*values.values()])
        self.keys_left_out = other_differing_keys([*values.values()], keys)
        columns = [shown(key, [*values.values()]) for key in keys]
        self.keys = [heading for heading, _ in columns]
        self.cells = {each: [""] * len(columns) for each in results}
        self.cells |= {each: [cells[n] for _, cells in columns] for n, each in enumerate(values)}
        self.results = sorted(results, key=lambda each: list(map(_order, self.cells[each])))
        self.setting_keys = [key for key in self.keys if key not in REPEATS]
        groups = defaultdict(list)
        for each in self.results:
            own = ("" if cell == "null" else cell for cell in self.setting_cells(each))
            groups[tuple(own) if each in values else each].append(each)
        self.settings = list(groups.values())
        self.longest_label = max(len(self.label(group[0], False)) for group in self.settings)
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
            own = metric or self.metric_of([each])
            row: list[Any] = [*self.cells[each], each.status, each.step, *[own][:is_mixed]]
            row += [self.best(each, own), each.last(own)]
            row += [each.median("perf/records_per_s"), each.median("perf/data_wait")]
            rows.append([*row, each.parameters, each.summary.get("flops"), self.path_of(each)])
        others = ["records/s", "data wait", "parameters", "flops", "folder"]
        return [*self.keys, "status", "step", *scores, *others], rows

    def shown_runs(self, metric: str | None = None) -> Table:
        """For readers: the name and the score come first, and the keys last."""
        headings, rows = self.runs(metric)
        keys, is_mixed = len(self.keys), self.is_mixed and metric is None
        scores = range(keys + 2, keys + 4 + is_mixed)
        others = range(scores.stop, len(headings) - 1)
        order = [len(headings) - 1, *scores, keys, keys + 1, *others, *range(keys)]
        return ["run", *(headings[n] for n in order[1:])], [[row[n] for n in order] for row in rows]

    def notes(self) -> list[str]:
        notes = []
        if self.differing_files:
            notes.append(
                f"The runs' code differs in {listed(self.differing_files, 8)}, so they are kept "
                "apart by `code`. `evenstep report --pool-code` takes them as the same."
            )
        if self.keys_left_out:
            notes.append(
                f"They also differ in keys without a column: {listed(self.keys_left_out, 40)}."
            )
        return notes

    def failures(self) -> list[str]:
        return [
            f"{self.label(each)}: {each.summary['error'].splitlines()[0]}"
            for each in self.results
            if each.summary.get("error")
        ]

    def best(self, result: Result, metric: str) -> float | None:
        is_score = not (
            metric == "lr" or metric.startswith(("lr/", "perf/")) or "grad_norm" in metric
        )
        return result.best(metric) if is_score else None

    def setting_cells(self, result: Result) -> list[str]:
        return self.cells[result][: len(self.setting_keys)]

    def metric_of(self, group: list[Result]) -> str:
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
