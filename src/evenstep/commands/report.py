"""`evenstep report`."""

import argparse
from pathlib import Path

from evenstep.commands.command import Command


def report(options: argparse.Namespace, _arguments: list[str]) -> int:
    from evenstep.config.saved import defining_values
    from evenstep.reports.report import write_report

    write_report(Path(options.folder).expanduser().resolve(), defining_values)
    return 0


COMMAND = Command(
    report,
    "FOLDER",
    "Compare the runs in a folder: a table, report.csv and report.html.",
    {"folder": {"metavar": "FOLDER", "help": "a run, a sweep, or a folder of them"}},
)
