"""`evenstep profile`."""

import argparse
import json
import sys
from contextlib import redirect_stdout

from evenstep.commands.command import Command, switch
from evenstep.errors import require_at_least


def profile(options: argparse.Namespace, arguments: list[str]) -> int:
    from evenstep.runs.dry_run import dry_run
    from evenstep.tools.profiler import Profiler, findings_text

    require_at_least("--seconds", options.seconds, 1)
    for factory in dry_run(arguments):
        print(f"Measuring for about {options.seconds:g} seconds.", file=sys.stderr)
        with redirect_stdout(sys.stderr), factory.torch_switches():  # a dataset may print
            found = Profiler(factory).findings(options.seconds)
        print(json.dumps(found, indent=2) if options.json else findings_text(found))
    return 0


COMMAND = Command(
    profile,
    "[RUN] [overrides]",
    "Say whether the loader or the model limits the speed.",
    {
        "--seconds": {"type": float, "default": 25.0, "help": "time to measure for (25)"},
        "--json": switch("print the findings as JSON"),
    },
)
