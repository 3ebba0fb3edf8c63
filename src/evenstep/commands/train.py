"""`evenstep train`."""

import argparse
import os
from typing import TYPE_CHECKING

from evenstep.commands.command import Command
from evenstep.imports import import_torch

if TYPE_CHECKING:
    from evenstep.config.request import Request


def train(_options: argparse.Namespace, arguments: list[str]) -> int:
    from evenstep.config.request import read_request

    return start(read_request(arguments))


def start(request: "Request") -> int:
    import_torch()
    if request.multirun and not request.printing:
        from evenstep.sweeps.start import start_sweep

        return start_sweep(request)

    from evenstep.config.compose import compose
    from evenstep.distributed.ranks import under_torchrun
    from evenstep.launch.launcher import start_run

    if under_torchrun() and os.environ["RANK"] != "0":
        request = request.plus("hydra.run.dir=.")  # or Hydra would make a folder for each rank
    return start_run(lambda: compose(request))


COMMAND = Command(
    train, "[overrides]", "Train, or resume the run in hydra.run.dir.", runs_under_torchrun=True
)
