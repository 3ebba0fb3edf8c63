"""`evenstep check`."""

import argparse

from evenstep.commands.command import Command


def check(_options: argparse.Namespace, arguments: list[str]) -> int:
    from evenstep.runs.dry_run import dry_run
    from evenstep.tools.check_data import check_data

    problems = sum(check_data(factory) for factory in dry_run(arguments))
    return 1 if problems else 0


COMMAND = Command(check, "[RUN] [overrides]", "Read all the data, and report faults.")
