"""`evenstep diff`: how two runs differ, read from their folders. It runs none of their code."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from evenstep.checkpoints.files import Checkpoints
from evenstep.config import identity
from evenstep.config.saved import SavedRun
from evenstep.reports.tables import printable
from evenstep.runs.resume import OF_THE_SAMPLER
from evenstep.secret_values import written_secrets
from evenstep.tracking.losses import Losses
from evenstep.tracking.metrics_file import read_rows
from evenstep.tracking.provenance import lasting_attempts, read_packages
from evenstep.tracking.saved_code import differing_files, digests_of


@dataclass(frozen=True)
class Diff:
    """Each dict has the two runs' values of what differs. It is what `--json` prints."""

    config: identity.Differences
    code: list[str]
    packages: identity.Differences
    data: identity.Differences
    devices: identity.Differences
    first_step: int | None  # the first whose loss differs
    losses: tuple[float | None, float | None] | None  # at that step. None is not finite, or none
    scores: identity.Differences  # of the first validation at which any differs
    last_steps: tuple[int, int]
    weights: tuple[str | None, str | None]  # their hashes
    unknown: list[str]  # what a folder does not say

    @property
    def has_same_weights(self) -> bool:
        return self.weights[0] is not None and self.weights[0] == self.weights[1]


def compare_runs(a: SavedRun, b: SavedRun) -> Diff:
    runs = a, b
    code = [digests_of(run.metadata) for run in runs]
    if changed := differing_files(code):  # then the edit may have brought the others in
        changed = sorted({*changed, *(code[0].keys() ^ code[1].keys())})
    packages = [read_packages(run.folder, run.metadata) for run in runs]
    data = list(map(_data, runs))
    recorded = [Losses.read(run.folder.losses) for run in runs]
    unknown = [] if all(map(_knows_its_code, runs)) else ["code"]
    unknown += [] if all(packages) else ["packages"]
    unknown += [] if all(data) else ["data"]
    if has_every_step := all(each.columns for each in recorded):
        step, losses = _first_of_steps(*recorded)
    else:
        step, losses = _first_of_rows(a, b)
    summaries = [run.folder.read_summary() for run in runs]
    return Diff(
        config=_config(a, b),
        code=changed,
        packages=_differing(*packages),
        data=_differing(*data),
        devices=_differing(_devices(a), _devices(b)),
        first_step=step,
        losses=losses,
        scores=_first_scores(a, b),
        last_steps=(summaries[0].get("step", 0), summaries[1].get("step", 0)),
        weights=(summaries[0].get("weights_hash"), summaries[1].get("weights_hash")),
        unknown=unknown + ([] if has_every_step else ["each step's loss"]),
    )


def diff_text(found: Diff, a: SavedRun, b: SavedRun) -> str:
    shown = json.JSONEncoder(ensure_ascii=False).encode
    lines = [f"A         {a.folder}", f"B         {b.folder}"]
    for name in ("config", "code", "packages", "data", "devices"):
        part = getattr(found, name)
        if name != "code":
            part = [f"{key}: {shown(x)} in A, {shown(y)} in B" for key, (x, y) in part.items()]
        part = part or ["not recorded" if name in found.unknown else "the same"]
        lines += [f"{'' if n else name:<10}{each}" for n, each in enumerate(part)]
    if found.first_step is None or found.losses is None:
        lines.append("losses    the same at every step that both have")
        lines += [f"scores    {key}: {x} in A, {y} in B" for key, (x, y) in found.scores.items()]
    else:
        by = "by the logged row of" if "each step's loss" in found.unknown else "at"
        x, y = ("skipped or not finite" if n is None else shown(n) for n in found.losses)
        lines.append(f"losses    they part {by} step {found.first_step}: {x} in A, {y} in B")
    if found.last_steps[0] != found.last_steps[1]:
        lines.append("steps     {} in A, {} in B".format(*found.last_steps))
    hashes = "{} in A, {} in B".format(*(each or "no hash" for each in found.weights))
    lines.append(f"weights   {'the same' if found.has_same_weights else hashes}")
    return "\n".join(map(printable, lines))


def _config(a: SavedRun, b: SavedRun) -> identity.Differences:
    """An older run's may spell out a secret."""
    found = identity.differences(a.config, b.config, a.metadata["links"], b.metadata["links"])
    secrets = [secret for run in (a, b) for _, secret in written_secrets(run.config)]
    return {
        key: ("***", "***") if any(secret in str(values) for secret in secrets) else values
        for key, values in found.items()
    }


def _knows_its_code(run: SavedRun) -> bool:
    return all("code" in attempt for attempt in lasting_attempts(run.metadata))


def _data(run: SavedRun) -> dict[str, Any]:
    own = Checkpoints(run.folder.path).fingerprints()
    return {key: value for key, value in own.items() if key not in OF_THE_SAMPLER}


def _devices(run: SavedRun) -> dict[str, Any]:
    """A list, for what changed at a resume."""
    found = {}
    for key in ("device", "world_size", "threads", "python"):
        values = list(dict.fromkeys(each.get(key) for each in lasting_attempts(run.metadata)))
        found[key] = values[0] if len(values) == 1 else values
    return found


def _differing(a: dict[str, Any], b: dict[str, Any]) -> identity.Differences:
    keys = a | b if a and b else ()
    return {key: (a.get(key), b.get(key)) for key in keys if a.get(key) != b.get(key)}


def _first_of_steps(a: Losses, b: Losses) -> tuple[int | None, Any]:
    first, last = max(a.first_step, b.first_step), min(a.last_step, b.last_step)
    found = []
    # By their order, so that a phase may be renamed.
    for names in zip(a.columns, b.columns, strict=False) if first <= last else ():
        x, y = a.between(names[0], first, last), b.between(names[1], first, last)
        for at in np.flatnonzero((x != y) & ~(np.isnan(x) & np.isnan(y)))[:1]:
            pair = tuple(float(each[at]) if np.isfinite(each[at]) else None for each in (x, y))
            found.append((first + int(at), pair))
    return min(found, key=lambda each: each[0], default=(None, None))


def _first_scores(a: SavedRun, b: SavedRun) -> identity.Differences:
    theirs = {row["step"]: row for row in read_rows(b.folder.metrics)}
    for row in read_rows(a.folder.metrics):
        other = theirs.get(row["step"], {})
        shared = [name for name in row if name in other and name.startswith(("val/", "test/"))]
        if found := {name: (row[name], other[name]) for name in shared if row[name] != other[name]}:
            return found
    return {}


def _first_of_rows(a: SavedRun, b: SavedRun) -> tuple[int | None, Any]:
    """A row's loss is the mean since the row before, so both must be over the same steps."""

    def means(run: SavedRun) -> dict[tuple[int, int], float | None]:
        rows = [row for row in read_rows(run.folder.metrics) if "train/loss" in row]
        starts = [0, *(row["step"] for row in rows)]
        return {(n, row["step"]): row["train/loss"] for n, row in zip(starts, rows, strict=False)}

    ours, theirs = means(a), means(b)
    differing = (span for span in ours if theirs.get(span, ours[span]) != ours[span])
    return next(((span[1], (ours[span], theirs[span])) for span in differing), (None, None))
