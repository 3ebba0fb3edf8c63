"""Large models: FSDP's memory, the wait for a save, and the memory of a resume. Linux only."""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import TensorDataset

from evenstep.reports.tables import aligned

WIDTH = 2048
_FOUND: dict[str, Any] = {}


def _megabytes(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 / 1e6


def records() -> TensorDataset:
    """It is built before the model, so the memory now is the rank's start."""
    torch.optim.AdamW([nn.Parameter(torch.ones(1))])  # for what that imports
    _FOUND.setdefault("start", _megabytes("VmRSS"))
    return TensorDataset(torch.ones(64, WIDTH), torch.zeros(64, dtype=torch.int64))


def layers(count: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(count)))


class Meter:
    """With `only_steps`, the peak is of the training steps alone."""

    def __init__(self, only_steps: bool = False) -> None:
        self.only_steps, self.stalls, self.copies, self.paused = only_steps, [], [], None

    def on_start(self, context: Any) -> None:
        if self.only_steps:
            Path("/proc/self/clear_refs").write_text("5")

    def before_step(self, context: Any) -> None:
        if self.paused is not None:
            self.stalls.append(time.perf_counter() - self.paused)
        self.paused = None

    def after_step(self, context: Any) -> None:
        found = {"peak": _megabytes("VmHWM") - _FOUND["start"]}
        found |= {"stalls": self.stalls, "copies": self.copies}
        (context.folder / f"rank{context.rank}.json").write_text(json.dumps(found))
        if (
            context.plan.checkpoint.fires_at(context.step)
            and context.step < context.plan.total_steps
        ):
            time.sleep(8)  # a real run's saves are minutes apart
            state = context.optimizers["optimizer"].state
            tensors = [each for weight, own in state.items() for each in (weight, *own.values())]
            start = time.perf_counter()
            copy = [each.detach().clone() for each in tensors]
            self.copies.append(time.perf_counter() - start)
            del copy
            self.paused = time.perf_counter()


def _run(folder: str, count: int, *overrides: str) -> list[dict[str, Any]]:
    """What each rank has measured. Each run has new processes, so that the peaks are its own."""
    conf = Path(folder, "conf")
    nodes = {
        "model": {"_target_": "large.layers", "count": count},
        "dataset": {"train": {"_target_": "large.records"}},
        "callbacks": {"meter": {"_target_": "large.Meter"}},
    }
    for group, node in nodes.items():
        (conf / group).mkdir(parents=True, exist_ok=True)
        (conf / group / "large.yaml").write_text(json.dumps(node))
    fixed = ["optimizer=adamw", "batch_size=8", "launch.device=cpu", "loader.workers=0"]
    fixed += ["schedule.checkpoint_every=never", f"hydra.run.dir={folder}/run"]
    command = [sys.executable, "-m", "evenstep", "train", f"--config-dir={conf}"]
    command += [*(f"{group}=large" for group in nodes), *fixed, *overrides]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=Path(__file__).parent)
    return [json.loads(path.read_text()) for path in Path(folder).glob("run/rank*.json")]


def _peak(folder: str, count: int, *overrides: str) -> float:
    return max(each["peak"] for each in _run(folder, count, *overrides))


def fsdp(_rounds: int) -> None:
    peaks = {}
    for kind in ("ddp", "fsdp"):
        with tempfile.TemporaryDirectory() as folder:
            run = f"parallel={kind}", "launch.nproc=4", "schedule.length=4batches"
            peaks[kind] = _peak(folder, 24, *run, "+callbacks.meter.only_steps=true")
    rows = [[kind, peak, f"{peak / peaks['ddp']:.2f}x"] for kind, peak in peaks.items()]
    print("\n100M parameters with AdamW on 4 ranks")
    print(aligned(["", "a rank's peak above its start (MB)", "to DDP"], rows))


def saves(rounds: int) -> None:
    rows = []
    for background in (True, False):
        with tempfile.TemporaryDirectory() as folder:
            run = f"schedule.length={rounds + 1}batches", "schedule.checkpoint_every=1batch"
            (found,) = _run(folder, 20, *run, f"checkpoint.background={background}")
        stalls, copies = found["stalls"], found["copies"]
        ratio = statistics.median(a / b for a, b in zip(stalls, copies, strict=True))
        rows.append([background, *map(statistics.median, (stalls, copies)), f"{ratio:.2f}x"])
    print("\nSaving a state of 1 GB")
    print(aligned(["checkpoint.background", "wait (s)", "one copy (s)", "to the copy"], rows))

    rows = []
    for run in (["launch.nproc=1"], ["launch.nproc=2"], ["launch.nproc=2", "parallel=fsdp"]):
        with tempfile.TemporaryDirectory() as folder:
            fresh = _peak(folder, 20, *run, "schedule.length=2batches")
            summary = Path(folder, "run/summary.json")  # so that `train` may lengthen it
            summary.write_text(summary.read_text().replace('"finished"', '"interrupted"'))
            resumed = _peak(folder, 20, *run, "schedule.length=4batches")
        size = 20 * (WIDTH + 1) * WIDTH * 12 / 1e6
        rows.append([" ".join(run), fresh, resumed, f"{(resumed - fresh) / size:.2f}x"])
    print("\nResuming from it: a rank's peak (MB)")
    print(aligned(["", "fresh", "resumed", "the difference, to the checkpoint"], rows))
