"""`evenstep report`."""

import argparse
from functools import partial
from pathlib import Path

from evenstep.commands.command import Command, switch


def report(options: argparse.Namespace, _arguments: list[str]) -> int:
    from evenstep.config.saved import saved_values
    from evenstep.reports.report import write_report

    values_of = partial(saved_values, pools_code=options.pool_code)
    write_report(
        Path(options.folder).expanduser().resolve(), values_of, options.metric, options.mode
    )
    return 0


COMMAND = Command(
    report,
    "FOLDER",
    "Compare the runs in a folder: tables, CSV, LaTeX and report.html.",
    {
        "folder": {
            "metavar": "FOLDER",
            "help": "a run, a sweep, or a folder with runs anywhere in it",
        },
        "--metric": {"help": "such as val/loss (default: each run's best.metric)"},
        "--mode": {"choices": ["min", "max"], "help": "default: the runs', or else by the name"},
        "--pool-code": switch("average runs whose code differs, as after a refactoring"),
    },
)
