"""`evenstep plan`."""

import argparse
import json
import sys
from contextlib import redirect_stdout

from evenstep.commands.describing import describe
from evenstep.commands.looking import experiments
from evenstep.tracking.run_folder import FORMAT
from evenstep.training.best import Best


def plan(options: argparse.Namespace, arguments: list[str]) -> int:
    for experiment in experiments(arguments):
        with redirect_stdout(sys.stderr):  # a dataset may print
            described = describe(experiment)
            Best(experiment.settings.best, experiment.task, experiment.plan)
            experiment.settings.param_groups.of(experiment.model, 1.0)
        if options.json:
            print(json.dumps({"format": FORMAT, **described}, indent=2))
        else:
            print(f"{experiment.job.name}\n" * bool(experiment.job.sweep) + described["text"])
    return 0
