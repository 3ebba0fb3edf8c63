"""`evenstep plan`."""

import argparse
import json
import sys
from contextlib import redirect_stdout

from evenstep.commands.command import Command, switch


def plan(options: argparse.Namespace, arguments: list[str]) -> int:
    from evenstep.checks.before_training import check_before_training
    from evenstep.checks.plan_summary import summarize
    from evenstep.checks.preflight import preflight
    from evenstep.config.experiment import build_experiment
    from evenstep.modules.first_weights import is_on_meta
    from evenstep.runs.dry_run import dry_run
    from evenstep.tracking.run_folder import FORMAT

    for factory in dry_run(arguments):
        with redirect_stdout(sys.stderr):  # a dataset may print
            experiment = build_experiment(factory, only_to_plan=True)
            preflight(experiment)
            findings = check_before_training(experiment, not is_on_meta(experiment.model))
            summary = summarize(experiment, findings)
        if options.json:
            print(json.dumps({"format": FORMAT, **summary}, indent=2))
            continue
        if factory.job.sweep:
            print(factory.job.name)
        print(summary["text"])
    return 0


COMMAND = Command(
    plan,
    "[RUN] [overrides]",
    "Print the plan, and train nothing.",
    {"--json": switch("print plan.json instead")},
)
