"""Whether `profile` is right, and whether the fast paths train as well as the plain one."""

import json
import statistics

from measuring import command, pace, trained
from photos import photo_folder

from evenstep.reports.tables import aligned


def _photos(*more: str) -> list[str]:
    quiet = ["schedule.validate_every=never", "schedule.checkpoint_every=never"]
    return [
        "dataset=image_folder",
        f"dataset.root={photo_folder()}",
        "augment.size=32",
        *quiet,
        *more,
    ]


def profile(_rounds: int) -> None:
    cases = {
        "photos, no workers": (_photos("loader=workers", "loader.workers=0"), 100),
        "ResNet-18": (["model=resnet18", "schedule.log_every=2batches", "dataset.test=null"], 20),
    }
    rows = []
    for name, (overrides, steps) in cases.items():
        found = json.loads(command("profile", *overrides, "--json"))
        run = [*overrides, f"schedule.length={steps}batches"]
        gains = [
            pace(trained(*run, *found["best"].split())) / pace(trained(*run)) for _ in range(3)
        ]
        rows.append(
            [
                name,
                found["verdict"],
                found["best"],
                found["predicted_gain"],
                statistics.median(gains),
            ]
        )
    print("\n" + aligned(["run", "verdict", "best", "predicted gain", "real gain"], rows))


def accuracy(_rounds: int) -> None:
    """At 32 pixels most crops are decoded at a reduced scale, so the paths differ the most."""
    rows = []
    for loader in ("workers", "threads", "threads loader.cache=64", "dali"):
        run = _photos(
            "dataset.val_fraction=0.25", "schedule.length=5epochs", *f"loader={loader}".split()
        )
        scores = [trained(*run, f"seed={seed}")[-1]["val/accuracy"] for seed in range(3)]
        rows.append([loader, statistics.mean(scores), min(scores), max(scores)])
    print("\n" + aligned(["loader", "accuracy, mean of 3 seeds", "least", "most"], rows))
