"""A row for each setting: its scores over seeds and folds, and how it stands against the best."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

from evenstep.reports.comparison import Comparison, Table
from evenstep.reports.intervals import Standing, mean_interval, standings
from evenstep.reports.results import Result

_LONGEST_NAME = 48
# In `summary.csv`, after the keys.
_COLUMNS = (
    *("runs", "unfinished", "metric", "best: mean", "best: std", "last: mean", "last: std"),
    *("test: mean", "test: std", "parameters", "mark", "best: low", "best: high"),
    *("test: low", "test: high", "difference", "difference: low", "difference: high"),
)
_SHOWN_FIRST = (
    *("best: mean", "best: low", "best: high", "mark"),
    *("difference", "difference: low", "difference: high"),
)


@dataclass(frozen=True)
class Setting:
    runs: list[Result]
    metric: str
    finished: list[Result]  # one for each seed and fold
    best: list[float]
    last: list[float]
    test: list[float]


class Summary:
    def __init__(self, comparison: Comparison, metric: str | None = None) -> None:
        """Without a metric, each setting has its own, and the commonest one is compared."""
        self.comparison, self.metric = comparison, metric or comparison.metric
        self.settings = [self._setting(runs, metric) for runs in comparison.settings]
        self.standings = [Standing()] * len(self.settings)
        if (mode := comparison.mode(self.metric)) is not None:
            compared = [own.best if own.metric == self.metric else [] for own in self.settings]
            self.standings = standings(compared, mode)

    def table(self) -> Table:
        """As `summary.csv` has it."""
        rows = [
            [*self.comparison.setting_cells(setting.runs[0]), *_cells(setting, standing)]
            for setting, standing in zip(self.settings, self.standings, strict=True)
        ]
        return [*self.comparison.setting_keys, *_COLUMNS], rows

    def shown(self) -> Table:
        """For readers: the name and the score come first, and the keys last."""
        comparison, rows = self.comparison, []
        order = [*_SHOWN_FIRST, *(name for name in _COLUMNS if name not in _SHOWN_FIRST)]
        is_mixed = len({setting.metric for setting in self.settings}) > 1
        for setting, standing in zip(self.settings, self.standings, strict=True):
            cells = dict(zip(_COLUMNS, _cells(setting, standing), strict=True))
            cells["unfinished"] = cells["unfinished"] or None
            cells["metric"] = cells["metric"] if is_mixed else None
            keys = comparison.setting_cells(setting.runs[0])
            rows.append([self.name(setting), *(cells[name] for name in order), *keys])
        return ["setting", *order, *comparison.setting_keys], rows

    def brief(self) -> Table:
        """For a terminal: an interval is a margin, and the name stands for the keys."""
        headings, shown = self.shown()
        first, rows = len(_COLUMNS) + 1, []
        for row in shown:
            cells = dict(zip(headings[:first], row, strict=False))
            rows.append(
                [
                    cells["setting"],
                    *_with_margin(cells["best: mean"], cells["best: high"]),
                    cells["mark"],
                    *_with_margin(cells["difference"], cells["difference: high"]),
                    *(cells[name] for name in ("runs", "unfinished", "metric", "last: mean")),
                    *_with_margin(cells["test: mean"], cells["test: high"]),
                ]
            )
        scores = ["best: mean", "±", "mark", "difference", "±"]
        return [
            "setting",
            *scores,
            "runs",
            "unfinished",
            "metric",
            "last: mean",
            "test: mean",
            "±",
        ], rows

    def name(self, setting: Setting) -> str:
        """Its keys or, if they are too many to read, its first run's folder."""
        first = setting.runs[0]
        if self.has_short_labels():
            return self.comparison.label(first, with_repeats=False)
        more = f" and {len(setting.runs) - 1} more" if setting.runs[1:] else ""
        return self.comparison.path_of(first) + more

    def has_short_labels(self) -> bool:
        return self.comparison.longest_label <= _LONGEST_NAME

    def verdict(self) -> str:
        return " ".join(filter(None, [self._on_marks(), self.caveat()]))

    def caveat(self) -> str:
        is_folded = "dataset.fold" in self.comparison.keys
        return "Folds share training data, so these intervals are too narrow." * is_folded

    def _on_marks(self) -> str:
        marks = [standing.mark for standing in self.standings]
        if "leads" in marks:
            return "A single run gives no interval, so no setting is called best. Add seed=0,1,2."
        if "tied" in marks:
            return f"{marks.count('tied')} settings are tied: these runs cannot tell them apart."
        return ""

    def _setting(self, runs: list[Result], metric: str | None) -> Setting:
        comparison = self.comparison
        metric = metric or comparison.metric_of(runs)
        # A seed that was run twice is no second sample.
        done = {tuple(comparison.cells[run]): run for run in runs if run.status == "finished"}
        finished = list(done.values())
        tested = metric.replace("val/", "test/", 1) if metric.startswith("val/") else ""
        return Setting(
            runs,
            metric,
            finished,
            best=_known([comparison.best(run, metric) for run in finished]),
            last=_known([run.last(metric) for run in finished]),
            test=_known([run.last(tested) for run in finished]),
        )


def _with_margin(mean: Any, high: float | None) -> tuple[Any, float | None]:
    return mean, None if high is None else high - mean


def _known(scores: list[float | None]) -> list[float]:
    return [score for score in scores if score is not None]


def _cells(setting: Setting, standing: Standing) -> list[Any]:
    unfinished = sum(run.status != "finished" for run in setting.runs)
    cells: list[Any] = [len(setting.finished), unfinished, setting.metric]
    for scores in (setting.best, setting.last, setting.test):
        cells += mean_and_spread(scores)
    cells += [setting.runs[0].parameters, standing.mark]
    for scores in (setting.best, setting.test):
        cells += mean_interval(scores) or (None, None)
    return [*cells, standing.difference, *(standing.interval or (None, None))]


def mean_and_spread(scores: list[float]) -> tuple[float | None, float | None]:
    if not scores or any(map(math.isnan, scores)):
        return math.nan if scores else None, None
    return statistics.mean(scores), statistics.stdev(scores) if len(scores) > 1 else None
