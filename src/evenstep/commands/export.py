"""`evenstep export`."""

import argparse
from pathlib import Path

from evenstep.commands.command import CHECKPOINT, RUN, WEIGHTS, Command


def export(options: argparse.Namespace, arguments: list[str]) -> int:
    from evenstep.config.request import read_request
    from evenstep.config.saved import SavedRun
    from evenstep.runs.trained import Trained
    from evenstep.tools.export import export_run

    saved, out = SavedRun.open(options.run), Path(options.out).expanduser().absolute()
    trained = Trained.read(saved.folder.path, options.checkpoint)
    weights = trained.choose_weights(options.weights, saved.folder.read_summary())
    for job in saved.same_run(read_request(arguments)):
        written = export_run(saved, job, trained, weights, options.format, out)
        print(f"Exported {trained.describe(weights)}, to {out}: {', '.join(written)}")
    return 0


COMMAND = Command(
    export,
    "RUN --out FOLDER [overrides]",
    "Write the trained model for use without evenstep.",
    {
        "run": RUN,
        "--out": {"metavar": "FOLDER", "required": True, "help": "the folder to write"},
        "--format": {
            "choices": ["safetensors", "onnx", "huggingface"],
            "default": "safetensors",
            "help": "default: safetensors",
        },
        "--checkpoint": CHECKPOINT,
        "--weights": WEIGHTS,
    },
)
