"""Prints the tables of a run or a sweep, and writes `report.csv` and `report.html`."""

from pathlib import Path

from evenstep.errors import UserError
from evenstep.reports.comparison import Comparison, ValuesOf
from evenstep.reports.page import write_page
from evenstep.reports.tables import aligned, printable, write_csv
from evenstep.tracking.metrics_file import count_damaged_lines


def write_report(folder: Path, values_of: ValuesOf) -> None:
    comparison = Comparison(folder, values_of)
    print(aligned(*comparison.runs()))
    if repeats := comparison.repeats():
        print(f"\n{comparison.metric} over seeds and folds\n{aligned(*repeats)}")
    for failure in comparison.failures():
        print(f"Failed: {printable(failure)}")
    for result in comparison.results:
        if damaged := count_damaged_lines(result.folder.metrics):
            print(
                f"Warning: {result.folder.metrics} has {damaged:,} damaged line(s), left out here."
            )
    write_csv(folder / "report.csv", *comparison.runs())
    try:
        print(
            f"\nThe curves are in {write_page(comparison)}, and the table in report.csv beside it."
        )
    except OSError as error:
        raise UserError(f"{folder / 'report.html'} cannot be written: {error.strerror}.") from error
