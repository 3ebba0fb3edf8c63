"""`evenstep eval`."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

from evenstep.commands.command import RUN, Command, switch


def evaluate(options: argparse.Namespace, arguments: list[str]) -> int:
    from evenstep.config.request import read_request
    from evenstep.config.saved import SavedRun
    from evenstep.experiment.tools.evaluate import score_checkpoint
    from evenstep.tracking.console import scores_text
    from evenstep.tracking.metrics_file import finite
    from evenstep.training.checkpoints import Checkpoints

    saved = SavedRun.open(options.run)
    path = Checkpoints(saved.folder.path).named_or_best(options.checkpoint)
    predictions = Path(options.predictions).absolute() if options.predictions else None
    for job in saved.same_run(read_request(arguments)):
        with redirect_stdout(sys.stderr):  # a dataset may print
            step, scores = score_checkpoint(saved, job, path, options.split, predictions)
        if options.json:
            print(json.dumps({"checkpoint": path.name, "step": step, **finite(scores)}))
            continue
        records = int(scores[f"{options.split}/records"])
        print(f"{path.name}, of step {step}, on {records:,} records")
        print(scores_text(scores, options.split))
        if predictions:
            print(f"The predictions are in {predictions}")
    return 0


COMMAND = Command(
    evaluate,
    "RUN [overrides]",
    "Score a checkpoint.",
    {
        "run": RUN,
        "--split": {"choices": ["val", "test"], "default": "val"},
        "--checkpoint": {"help": "best (default, if there is one), last or a file's name"},
        "--predictions": {"metavar": "CSV", "help": "write a row for each record"},
        "--json": switch("print the scores as JSON"),
    },
)
