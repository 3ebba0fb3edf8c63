"""`evenstep report`."""

import argparse
from pathlib import Path

from evenstep.commands.command import Command


def report(options: argparse.Namespace, _arguments: list[str]) -> int:
    from evenstep.config.saved import saved_values
    from evenstep.reports.report import write_report

    write_report(
        Path(options.folder).expanduser().resolve(), saved_values, options.metric, options.mode
    )
    return 0


COMMAND = Command(
    report,
    "FOLDER",
    "Compare the runs in a folder: tables, CSV files and report.html.",
    {
        "folder": {
            "metavar": "FOLDER",
            "help": "a run, a sweep, or a folder with runs anywhere in it",
        },
        "--metric": {"help": "such as val/loss (default: each run's best.metric)"},
        "--mode": {"choices": ["min", "max"], "help": "default: the runs', or else by the name"},
    },
)
