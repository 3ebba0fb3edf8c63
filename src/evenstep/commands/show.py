"""`evenstep show`."""

import argparse
from pathlib import Path

from evenstep.commands.command import Command


def show(options: argparse.Namespace, arguments: list[str]) -> int:
    from evenstep.runs.dry_run import dry_run
    from evenstep.tools.show_step import show_step

    out = Path(options.out or f"step-{options.step}.png").absolute()
    for factory in dry_run(arguments):
        show_step(factory, options.step, out)
    return 0


COMMAND = Command(
    show,
    "[RUN] [overrides] --step N",
    "List and draw the records of a step.",
    {
        "--step": {"type": int, "default": 1, "metavar": "N", "help": "the first is 1"},
        "--out": {"metavar": "PNG", "help": "default: step-N.png"},
    },
)
