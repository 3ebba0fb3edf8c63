"""The runs in a folder, side by side: what differs between them, and how each did."""

import json
import statistics
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evenstep.errors import UserError
from evenstep.tracking.metrics_file import Row, read_rows
from evenstep.tracking.run_folder import RunFolder

_REPEATS = ("seed", "dataset.fold")  # runs that differ only in these are one experiment

ValuesOf = Callable[[RunFolder], dict[str, Any]]  # the values that define a run's experiment
Table = tuple[list[str], list[list[Any]]]


@dataclass(frozen=True)
class Result:
    folder: RunFolder
    overrides: dict[str, str]
    status: str
    summary: dict[str, Any]
    rows: list[Row]

    @classmethod
    def read(cls, folder: RunFolder) -> "Result":
        """A run that cannot be read is listed as such, and hides no other."""
        try:
            pairs = (each.partition("=") for each in folder.read("run")["overrides"])
            overrides = {key.lstrip("+"): _unquoted(value) for key, _, value in pairs}
            summary = folder.read("summary")
        except UserError as error:
            return cls(folder, {}, "unreadable", {"error": str(error)}, [])
        status = summary.get("status", "running")
        status = "killed" if status == "running" and not folder.is_in_use() else status
        return cls(folder, overrides, status, summary, read_rows(folder.metrics))

    def values(self, metric: str) -> list[float]:
        return [row[metric] for row in self.rows if row.get(metric) is not None]

    def best(self, metric: str, mode: str) -> float | None:
        return (max if mode == "max" else min)(self.values(metric), default=None)

    def last(self, metric: str) -> float | None:
        return next(reversed(self.values(metric)), None)

    def median(self, metric: str) -> float | None:
        return statistics.median(values) if (values := self.values(metric)) else None


class Comparison:
    def __init__(self, folder: Path, values_of: ValuesOf | None = None) -> None:
        self.folder = folder
        paths = [folder] if (folder / "run.json").exists() else _runs_under(folder)
        if not paths:
            raise UserError(f"{folder} holds no run. Name a run's or a sweep's folder.")
        results = [Result.read(RunFolder(path)) for path in paths]
        if values_of is not None:
            _add_hidden_differences(results, values_of)
        self.keys = [
            key
            for key in dict.fromkeys(key for each in results for key in each.overrides)
            if len({each.overrides.get(key) for each in results}) > 1
        ]
        self.results = sorted(results, key=lambda each: list(map(_order, self._own(each))))
        bests = [each.summary["best"] for each in results if each.summary.get("best")]
        chosen = [(best["metric"], best["mode"]) for best in bests] or [("train/loss", "min")]
        self.metric, self.mode = statistics.mode(chosen)

    def label(self, result: Result) -> str:
        own = [f"{key}={result.overrides[key]}" for key in self.keys if key in result.overrides]
        return " ".join(own) or result.folder.path.name

    def runs(self) -> Table:
        scores = [f"best {self.metric}", f"last {self.metric}"]
        headings = [*self.keys, "status", "step", *scores, "records/s", "data wait", "folder"]
        return headings, [
            [
                *self._own(each),
                each.status,
                each.last("step"),
                each.best(self.metric, self.mode),
                each.last(self.metric),
                each.median("perf/records_per_s"),
                each.median("perf/data_wait"),
                str(
                    each.folder.path.relative_to(self.folder.parent if self.is_one else self.folder)
                ),
            ]
            for each in self.results
        ]

    @property
    def is_one(self) -> bool:
        return self.results[0].folder.path == self.folder

    def repeats(self) -> Table | None:
        """The mean and the sample standard deviation over the finished seeds or folds."""
        keys = [key for key in self.keys if key not in _REPEATS]
        groups = defaultdict(list)
        for each in self.results:
            if each.status == "finished" and each.values(self.metric):
                groups[tuple(each.overrides.get(key, "") for key in keys)].append(each)
        if keys == self.keys or not groups:
            return None
        rows = []
        for own, results in groups.items():
            bests: list[Any] = [each.best(self.metric, self.mode) for each in results]
            lasts: list[Any] = [each.last(self.metric) for each in results]
            rows.append([*own, len(results), *_mean_and_spread(bests), *_mean_and_spread(lasts)])
        return [*keys, "runs", "best: mean", "std", "last: mean", "std"], rows

    def failures(self) -> list[str]:
        return [
            f"{self.label(each)}: {each.summary['error'].splitlines()[0]}"
            for each in self.results
            if each.summary.get("error")
        ]

    def _own(self, result: Result) -> list[str]:
        return [result.overrides.get(key, "") for key in self.keys]


def _add_hidden_differences(results: list[Result], values_of: ValuesOf) -> None:
    """Runs with the same overrides may still differ, as after an edit of `conf/`. Shows in what."""
    values, alike = {}, defaultdict(list)
    for result in results:
        with suppress(UserError):  # it is listed as unreadable
            values[result.folder] = own = values_of(result.folder)
            typed = frozenset((k, v) for k, v in result.overrides.items() if k not in _REPEATS)
            alike[typed].append(own)
    hidden = {
        key
        for group in alike.values()
        for key in set().union(*group)
        if any(each.get(key) != group[0].get(key) for each in group)
    }
    for result in results:
        for key in sorted(hidden):
            result.overrides.setdefault(key, str(values.get(result.folder, {}).get(key, "")))


def _runs_under(folder: Path) -> list[Path]:
    return sorted(
        path.parent for depth in ("*", "*/*") for path in folder.glob(f"{depth}/run.json")
    )


def _unquoted(value: str) -> str:
    is_quoted = len(value) > 1 and value[0] == value[-1] in "'\""
    return value[1:-1].replace("\\" + value[0], value[0]) if is_quoted else value


def _order(value: str) -> tuple[float, str]:
    try:
        return float(json.loads(value)), ""
    except (ValueError, TypeError):
        return float("inf"), value


def _mean_and_spread(values: list[float]) -> tuple[float, float | None]:
    return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None
