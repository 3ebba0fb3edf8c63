"""The page of `evenstep diff`: a report of the two runs, with each step's loss."""

import os
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

import numpy as np

from evenstep.reports.columns import Values
from evenstep.reports.comparison import Comparison
from evenstep.reports.curves import AXES, Curve
from evenstep.reports.page import PAGE, page_data, page_text
from evenstep.reports.report import refuse_to_replace
from evenstep.reports.results import Result
from evenstep.storage import write_text, writing_output
from evenstep.tracking.losses import Losses
from evenstep.tracking.run_folder import RunFolder

_NEAR = 50  # steps, on each side of the one at which they part


def write_diff_page(folders: list[RunFolder], step: int | None, text: str, path: Path) -> None:
    refuse_to_replace(path, PAGE)
    results = [_with_steps_near(Result.read(folder), step) for folder in folders]
    names = dict(zip(map(id, folders), "AB", strict=True))
    above = Path(os.path.commonpath([folder.path.parent for folder in folders]))
    comparison = Comparison(above, results, lambda each: Values({"run": names[id(each)]}, ("run",)))
    first = next((name for name in comparison.metrics if name.endswith("each step")), None)
    data = page_data(comparison)
    data |= {"title": "evenstep diff", "notes": [text], "axis": 1}
    data |= {"metric": first or comparison.metric}
    for run, result in zip(data["runs"], comparison.results, strict=True):
        relative = os.path.relpath(result.folder.path, path.parent)
        run["page"] = f"./{quote(os.fsencode(relative))}/{PAGE}"
    if step is not None:
        losses = [
            name for name in comparison.metrics if name.startswith("train/") and "loss" in name
        ]
        data["runs"][0]["marks"] = [[name, step, f"They part at step {step}"] for name in losses]
    with writing_output(path):
        write_text(path, page_text(data))


def _with_steps_near(result: Result, step: int | None) -> Result:
    if step is None:
        return replace(result, spikes=[])
    losses, curves = Losses.read(result.folder.losses), {}
    for name in losses.columns:
        first = max(step - _NEAR, losses.first_step)
        curve = curves[f"{name}, each step"] = Curve()
        for at, loss in enumerate(losses.between(name, first, step + _NEAR).tolist(), first):
            curve.add(
                [at if axis == "step" else None for axis in AXES],
                loss if np.isfinite(loss) else None,
            )
    return replace(result, curves=curves | result.curves, spikes=[])
