"""`evenstep fork`."""

import argparse
from dataclasses import replace

from evenstep.commands.command import RUN, Command, checkpoint_name, switch
from evenstep.commands.train import start


def fork(options: argparse.Namespace, arguments: list[str]) -> int:
    from evenstep.config.request import key_of, quoted, read_request
    from evenstep.config.saved import SavedRun

    parent, request = SavedRun.open(options.run, only_config=True), read_request(arguments)
    skips = "skip_steps" in map(key_of, request.overrides)
    checkpoint = options.checkpoint or (None if skips else "last")
    overrides = [
        f"parent.run={quoted(parent.url or parent.folder.path)}",
        "checkpoint.remote=null",  # a mirror belongs to one run
        f"parent.take={'weights' if options.weights_only else 'all'}",
        f"parent.checkpoint={'null' if checkpoint is None else quoted(checkpoint)}",
        *request.overrides,
    ]
    return start(parent.as_base_of(replace(request, overrides=overrides)))


COMMAND = Command(
    fork,
    "RUN [overrides]",
    "Start a new run from an old one's config and checkpoint.",
    {
        "run": RUN,
        "--checkpoint": {
            "type": checkpoint_name,
            "help": "last, best, a name or a file (default: the last before skip_steps)",
        },
        "--weights-only": switch("start at step 0, with only the weights"),
    },
    runs_under_torchrun=True,
)
