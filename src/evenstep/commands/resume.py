"""`evenstep resume`."""

import argparse

from evenstep.commands.command import RUN, Command


def resume(options: argparse.Namespace, arguments: list[str]) -> int:
    from evenstep.config.request import read_request
    from evenstep.config.saved import SavedRun
    from evenstep.launch.launcher import start_run

    request = read_request(arguments)

    return start_run(lambda: SavedRun.open(options.run, only_config=True).to_resume(request))


COMMAND = Command(
    resume,
    "RUN [overrides]",
    "Continue a run from its saved config and checkpoint.",
    {"run": RUN},
    runs_under_torchrun=True,
)
