"""`evenstep resume`."""

import argparse
from dataclasses import replace

from evenstep.commands.command import RUN, Command


def resume(options: argparse.Namespace, arguments: list[str]) -> int:
    from evenstep.config.job import Job
    from evenstep.config.request import read_request
    from evenstep.config.saved import SavedRun
    from evenstep.launch.start import start_run

    request = read_request(arguments)

    def jobs() -> list[Job]:
        found = SavedRun.open(options.run).same_run(request)
        return [replace(job, may_extend=True) for job in found]

    return start_run(jobs)


COMMAND = Command(
    resume,
    "RUN [overrides]",
    "Continue a run from its saved config and checkpoint.",
    {"run": RUN},
    runs_under_torchrun=True,
)
