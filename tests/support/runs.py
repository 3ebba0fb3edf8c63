"""Reads what a run left behind, without the code under test."""

import json
import signal
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


def read_json(path):
    return json.loads(Path(path).read_text())


def rows(run, perf=False):
    found = map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in row.items() if perf or not k.startswith("perf/")} for row in found]


def column(run, name):
    return [row[name] for row in rows(run, perf=True) if name in row]


def steps_with(run, name):
    return [row["step"] for row in rows(run) if name in row]


def summary(run):
    return read_json(Path(run) / "summary.json")


def checkpoint(run, name="last"):
    return torch.load(Path(run) / "checkpoints" / f"{name}.pt", weights_only=True)


def weights(run, name="last"):
    return checkpoint(run, name)["model"]


def optimizer_states(saved):
    entries = [saved, *saved.get("optimizers", {}).values()]
    return [each["optimizer"]["state"] for each in entries if each["optimizer"] is not None]


def assert_same_run(run, reference, but=()):
    """To the bit."""
    ours, theirs = checkpoint(run), checkpoint(reference)
    for part in ("model", "ema", "step"):
        torch.testing.assert_close(ours[part], theirs[part], rtol=0, atol=0)
    torch.testing.assert_close(optimizer_states(ours), optimizer_states(theirs), rtol=0, atol=0)
    ours, theirs = ([row | dict.fromkeys(but) for row in rows(each)] for each in (run, reference))
    assert ours == theirs, (ours, theirs)
    assert summary(run)["best"] == summary(reference)["best"]


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


def recipe(name):
    """Its override. The test is skipped in a project that has deleted the recipe."""
    if not (ROOT / f"conf/experiment/{name}.yaml").exists():
        pytest.skip(f"this project has no recipe {name}")
    return f"experiment={name}"


class StopBroken:
    def __init__(self, step):
        self.step = step

    def after_step(self, context):
        if context.step == self.step and context.folder.name == "broken":
            signal.raise_signal(signal.SIGTERM)


def stops_broken_at(step):
    """Overrides that interrupt a run whose folder is named `broken`, and no other."""
    return "+callbacks.stop._target_=support.runs.StopBroken", f"+callbacks.stop.step={step}"
