"""Prints the tables of a run or a sweep, and writes them as CSV, as LaTeX and as `report.html`."""

import re
from pathlib import Path

from evenstep.errors import UserError, nearest
from evenstep.reports.comparison import Comparison, ValuesOf
from evenstep.reports.intervals import CONFIDENCE
from evenstep.reports.latex import FIRST_LINE, latex_table
from evenstep.reports.page import PAGE, refresh_run_page, write_page
from evenstep.reports.results import Result, find_runs
from evenstep.reports.summary import Summary
from evenstep.reports.tables import aligned, printable, write_csv
from evenstep.storage import write_text, writing_output
from evenstep.tracking.metrics_file import count_damaged_lines
from evenstep.tracking.run_folder import RunFolder

# How each file that a report writes has begun, in every release.
_MARKS = {
    PAGE: rb"(?s).{0,500}<title>evenstep</title>",
    "report.csv": rb"[^\n]*status,step,",
    "summary.csv": rb"[^\n]*runs,[^\n]*metric,",
    "summary.tex": re.escape(FIRST_LINE.encode()),
}


def write_report(
    folder: Path, values_of: ValuesOf, metric: str | None = None, mode: str | None = None
) -> None:
    if not (paths := find_runs(folder)):
        raise UserError(f"{folder} holds no run. Name a run's or a sweep's folder.")
    comparison = Comparison(folder, [Result.read(RunFolder(path)) for path in paths], values_of)
    if metric is not None and metric not in comparison.metrics:
        raise UserError(f"no run has logged {metric}. {nearest(metric, comparison.metrics)}")
    if mode is not None:
        comparison.stated_modes[metric or comparison.metric] = mode
    summary = Summary(comparison, metric)
    _print(summary, metric)
    for name in _MARKS:
        refuse_to_replace(folder / name, name)
    write_csv(folder / "report.csv", *comparison.runs(metric))
    scored = [name for name in comparison.metrics if name != "lr" and not name.startswith("perf/")]
    rows = [row for name in scored for row in Summary(comparison, name).table()[1]]
    write_csv(folder / "summary.csv", summary.table()[0], rows)
    with writing_output(folder / "summary.tex"):
        write_text(folder / "summary.tex", latex_table(summary))
    for result in comparison.results if paths != [folder] else ():
        refresh_run_page(result)
    with writing_output(folder / PAGE):
        page = write_page(comparison, metric)
    print(f"\nThe curves are in {page}, and the tables beside it as CSV and LaTeX.")


def refuse_to_replace(path: Path, kind: str) -> None:
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if re.match(_MARKS[kind], file.read(2**16)) is None:
                raise UserError(f"{path} is not from evenstep, and would be replaced.\nRename it.")


def _print(summary: Summary, metric: str | None) -> None:
    comparison = summary.comparison
    if len(comparison.results) > 1:
        print(
            f"{printable(summary.metric)} ({comparison.direction(summary.metric)}), over seeds and "
            f"folds. ± is a {CONFIDENCE:.0%} confidence interval."
        )
        print(aligned(*summary.brief()))
        print(f"{summary.verdict()}\n".lstrip())
    print(aligned(*comparison.shown_runs(metric)))
    for failure in comparison.failures():
        print(f"Failed: {printable(failure)}")
    for note in comparison.notes():
        print(f"Note: {printable(note)}")
    for result in comparison.results:
        run = f" in {comparison.path_of(result)}" if len(comparison.results) > 1 else ""
        for spike in result.spikes:
            print(printable(f"Spike{run} at {spike}"))
        if damaged := count_damaged_lines(result.folder.metrics):
            print(
                f"Warning: {result.folder.metrics} has {damaged:,} damaged line(s), left out here."
            )
