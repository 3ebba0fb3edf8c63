"""`evenstep predict`."""

import argparse
import os
from dataclasses import replace
from pathlib import Path

from evenstep.commands.command import CHECKPOINT, RUN, WEIGHTS, Command, output_file
from evenstep.errors import UserError

# What suited the training may not suit this input or this machine.
_DEFAULTS = ("launch.nproc=1", "launch.max_restarts=0", "loader=auto")


def predict(options: argparse.Namespace, arguments: list[str]) -> int:
    from evenstep.config.job import Job
    from evenstep.config.request import key_of, read_request
    from evenstep.config.saved import SavedRun
    from evenstep.launch.launcher import start_run

    source = Path(options.input).expanduser().absolute()
    if not source.exists():
        raise UserError(f"{options.input} does not exist. Name images, an array, a table or YAML.")
    out = output_file(options.out)
    request = read_request(arguments)
    given = set(map(key_of, request.overrides))
    defaults = [each for each in _DEFAULTS if key_of(each) not in given]

    def jobs() -> list[Job]:
        saved = SavedRun.open(options.run)
        asked = {"run": str(saved.folder.path), "input": str(source), "out": str(out)}
        asked |= {
            "as_typed": options.input,
            "checkpoint": options.checkpoint,
            "weights": options.weights,
        }
        found = saved.same_run(request.plus(*defaults))
        return [replace(job, predict=asked, folder=os.devnull) for job in found]

    return start_run(jobs)


COMMAND = Command(
    predict,
    "RUN INPUT --out FILE [overrides]",
    "Predict for unlabelled data.",
    {
        "run": RUN,
        "input": {"metavar": "INPUT", "help": "images, an array, a table, or a dataset's YAML"},
        "--out": {"metavar": "FILE", "required": True, "help": "a .csv or .jsonl file to write"},
        "--checkpoint": CHECKPOINT,
        "--weights": WEIGHTS,
    },
    runs_under_torchrun=True,
)
