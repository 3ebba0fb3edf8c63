"""`evenstep report`."""

import argparse
from pathlib import Path

from evenstep.errors import UserError
from evenstep.tracking.comparison import Comparison
from evenstep.tracking.page import write_page
from evenstep.tracking.tables import aligned, printable, write_csv


def report(options: argparse.Namespace, _arguments: list[str]) -> int:
    report_on(Path(options.folder).expanduser().resolve())
    return 0


def report_on(folder: Path) -> None:
    comparison = Comparison(folder)
    print(aligned(*comparison.runs()))
    if repeats := comparison.repeats():
        print(f"\n{comparison.metric} over seeds and folds\n{aligned(*repeats)}")
    for failure in comparison.failures():
        print(f"Failed: {printable(failure)}")
    write_csv(folder / "report.csv", *comparison.runs())
    try:
        print(
            f"\nThe curves are in {write_page(comparison)}, and the table in report.csv beside it."
        )
    except OSError as error:
        raise UserError(f"{folder / 'report.html'} cannot be written: {error.strerror}.") from error
