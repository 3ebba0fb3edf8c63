"""`evenstep replay`."""

import argparse
from pathlib import Path

from evenstep.commands.command import RUN, Command, switch
from evenstep.errors import require_at_least


def replay(options: argparse.Namespace, arguments: list[str]) -> int:
    from evenstep.config.request import read_request
    from evenstep.config.saved import SavedRun
    from evenstep.tools import replay

    require_at_least("--tolerance", options.tolerance, 0)
    saved, save = SavedRun.open(options.run), options.save and Path(options.save).absolute()
    asked = replay.Replay(options.step, options.tolerance, save, options.pdb)
    jobs = saved.same_run(read_request(arguments))
    return 0 if all(replay.replay(saved, job, asked) for job in jobs) else 1


COMMAND = Command(
    replay,
    "RUN --step N [overrides]",
    "Recompute a step in one process, and check it against the log.",
    {
        "run": RUN,
        "--step": {"type": int, "required": True, "metavar": "N"},
        "--tolerance": {"type": float, "default": 0.01, "help": "relative, without exact (0.01)"},
        "--save": {"metavar": "FILE", "help": "write the state before the step, and its batch"},
        "--pdb": switch("stop in the debugger before the step"),
    },
)
