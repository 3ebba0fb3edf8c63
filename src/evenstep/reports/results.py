"""Finds the runs in a folder, and reads how each did."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evenstep.errors import UserError
from evenstep.reports.curves import Curve, read_curves
from evenstep.reports.spikes import Spike, find_spikes
from evenstep.tracking.losses import Losses
from evenstep.tracking.run_folder import RunFolder


@dataclass(frozen=True, eq=False)
class Result:
    folder: RunFolder
    status: str
    summary: dict[str, Any]
    sweep: str | None = None
    curves: dict[str, Curve] = field(default_factory=dict)
    step: int | None = None
    spikes: list[Spike] = field(default_factory=list)
    parameters: int | None = None

    @classmethod
    def read(cls, folder: RunFolder) -> "Result":
        """A run that cannot be read is listed as such, and hides no other."""
        try:
            sweep, summary = folder.read("run").get("sweep"), folder.read("summary")
            spikes = find_spikes(Losses.read(folder.losses))
        except UserError as error:
            return cls(folder, "unreadable", {"error": str(error)})
        parameters = None
        with suppress(UserError):  # the scores do not need the plan
            parameters = folder.read("plan").get("parameters")
        status = summary.get("status", "running")
        status = "killed" if status == "running" and not folder.is_in_use() else status
        return cls(folder, status, summary, sweep, *read_curves(folder.metrics), spikes, parameters)

    @property
    def objective(self) -> tuple[str, str] | None:
        """The metric that chose its best.pt, and the direction."""
        if best := self.summary.get("best"):
            return best["metric"], best["mode"]
        has_validated = any(name.startswith("val") for name in self.curves)
        return ("train/loss", "min") if self.status == "finished" and not has_validated else None

    def best(self, metric: str) -> float | None:
        """The score of `best.pt`, or of the last weights if there is none. Never a curve's peak."""
        if (best := self.summary.get("best")) and not metric.startswith("test/"):
            return math.nan if best.get(metric, 0) is None else best.get(metric)
        return self.last(metric)

    def last(self, metric: str) -> float | None:
        return self.curves[metric].last if metric in self.curves else None

    def median(self, metric: str) -> float | None:
        return self.curves[metric].median() if metric in self.curves else None


def find_runs(folder: Path) -> list[Path]:
    """The folder itself if it is a run, and else the runs at any depth under it."""
    if (folder / "run.json").exists():
        return [folder]
    found, seen = [], set()
    for path, inner, files in os.walk(folder, followlinks=True):
        is_new = (real := Path(path).resolve()) not in seen
        seen.add(real)
        own = ("checkpoints", "code", "media", "wandb") if "run.json" in files else ()
        inner[:] = sorted(name for name in inner if is_new and name[0] != "." and name not in own)
        found += [Path(path)] if is_new and "run.json" in files else []
    return found
