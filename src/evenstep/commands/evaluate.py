"""`evenstep eval`."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

from evenstep.commands.command import CHECKPOINT, RUN, Command, switch


def evaluate(options: argparse.Namespace, arguments: list[str]) -> int:
    from evenstep.config.request import read_request
    from evenstep.config.saved import SavedRun
    from evenstep.distributed.ranks import Crashed, Ranks
    from evenstep.runs.trained import Trained
    from evenstep.tools.evaluate import score_checkpoint
    from evenstep.tracking.console import scores_text
    from evenstep.tracking.metrics_file import finite

    request = read_request(arguments)
    saved = SavedRun.open(options.run, copy_to=request.run_dir)
    trained = Trained.read(saved.folder.path, options.checkpoint)
    path, step = trained.path, trained.state["step"]
    predictions = Path(options.predictions).absolute() if options.predictions else None
    for job in saved.same_run(request):
        with redirect_stdout(sys.stderr):  # a dataset may print
            try:
                scores = score_checkpoint(saved, job, trained, options.split, predictions)
            except Crashed as error:
                error.raise_on_its_rank(Ranks())
        if options.json:
            print(json.dumps({"checkpoint": path.name, "step": step, **finite(scores)}))
            continue
        records = sum(int(n) for name, n in scores.items() if name.endswith("/records"))
        print(f"{trained.describe('model')}, on {records:,} records")
        print(scores_text(scores, options.split if options.split in ("test", "train") else "val"))
        if predictions:
            print(f"The predictions are in {predictions}")
    return 0


COMMAND = Command(
    evaluate,
    "RUN [overrides]",
    "Score a checkpoint.",
    {
        "run": RUN,
        "--split": {
            "default": "val",
            "help": "val (default), test, train, or a name in dataset.extra_val",
        },
        "--checkpoint": CHECKPOINT,
        "--predictions": {"metavar": "CSV", "help": "write a row for each record, with its loss"},
        "--json": switch("print the scores as JSON"),
    },
)
