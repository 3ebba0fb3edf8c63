"""Hits one run with random SIGKILLs and SIGTERMs, and compares it with an unbroken run.

    python scripts/faults.py --faults 50

With --exact it is the default recipe with dropout, and every restart has another number of ranks.
With --fsdp the model is sharded. With --remote the run has a mirror in an S3 server that fails one
request in ten, and each fault kills every process and deletes the folder.
The targets are the launcher, the ranks and their workers. It finds them through Linux's /proc.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch

from evenstep.checkpoints.files import read_checkpoint
from evenstep.checkpoints.shard_files import in_memory

# Enough steps that the run is still going at the last fault.
_STEPS_A_FAULT = 60
_OVERRIDES = [
    *("launch.device=cpu", "launch.max_restarts=3"),
    *("loader=workers", "loader.workers=1", "model.width=4", "model.dropout=0.2", "ema_decay=0.9"),
    *("schedule=by_batches", "schedule.checkpoint_every=2batches", "schedule.log_every=3batches"),
    "schedule.validate_every=25batches",
]
_EXACT = ["exact=true", "micro_batch_size=12", "model.dropout=0.2", "launch.device=cpu"]
_EXACT += ["schedule.checkpoint_every=20batches"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--exact", action="store_true")
    parser.add_argument("--fsdp", action="store_true")
    parser.add_argument("--remote", action="store_true", help="needs the extra `all`")
    options = parser.parse_args()
    draws, dealt = random.Random(options.seed), Counter[str]()
    steps = _STEPS_A_FAULT * (options.faults + 1)
    overrides = _EXACT if options.exact else [*_OVERRIDES, f"schedule.length={steps}batches"]
    overrides += ["parallel=fsdp", "parallel.min_block_size=100"] * options.fsdp
    ranks = itertools.cycle([1, 2, 3, 4] if options.exact else [2])

    def start(run: Path) -> subprocess.Popen[bytes]:
        mirror = [f"checkpoint.remote=s3://runs/{run.name}"] * options.remote
        return _start(run, [*overrides, *mirror, f"launch.nproc={next(ranks)}"])

    store = _failing_store() if options.remote else nullcontext()
    with tempfile.TemporaryDirectory() as scratch, store:
        whole, broken = Path(scratch, "whole"), Path(scratch, "broken")
        _finish(start(whole), whole)
        launcher = start(broken)
        while dealt.total() < options.faults:
            if not _trains_on(launcher, broken, draws.randint(1, 15 if options.remote else 6)):
                if launcher.returncode == 0:
                    sys.exit(f"The run finished after only {dealt.total()} faults.")
                launcher = start(broken)
                continue
            time.sleep(draws.uniform(0, 0.05))  # so that some land inside a save
            if options.remote:
                _vanish(launcher, broken)
                dealt["machines lost"] += 1
                continue
            kind = draws.choice(["launcher", "rank", "worker"])
            number = draws.choice([signal.SIGKILL, signal.SIGTERM])
            with suppress(ProcessLookupError, IndexError):  # it is on its way out already
                os.kill(draws.choice(_family(launcher.pid)[kind]), number)
                dealt[f"{number.name} to a {kind}"] += 1
                print(f"fault {dealt.total()}: {number.name} to a {kind}", flush=True)
                time.sleep(0.5)
        if launcher.wait() != 0:
            _finish(start(broken), broken)
        torch.testing.assert_close(_state(broken), _state(whole), rtol=0, atol=0)
        if _rows(broken) != _rows(whole):
            sys.exit("The metrics differ.")
        print("Weights:", json.loads((broken / "summary.json").read_text())["weights_hash"])
    print(f"After {options.faults} faults the weights, optimizer and metrics are identical.")
    print(", ".join(f"{count} {name}" for name, count in sorted(dealt.items())))


@contextmanager
def _failing_store() -> Iterator[None]:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.store import moto

    with moto() as proxy:
        os.environ |= proxy.variables
        proxy.client().create_bucket(Bucket="runs")
        proxy.failing = 0.1
        yield
        print(f"{proxy.failed} of {proxy.requests} requests failed.")


def _vanish(launcher: subprocess.Popen[bytes], run: Path) -> None:
    for pid in itertools.chain(*_family(launcher.pid).values()):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    launcher.wait()
    time.sleep(0.5)
    print(
        "lost the machine at step",
        json.loads((run / "summary.json").read_text())["step"],
        flush=True,
    )
    shutil.rmtree(run)


def _start(run: Path, overrides: list[str]) -> subprocess.Popen[bytes]:
    with run.with_suffix(".txt").open("w") as log:
        command = [sys.executable, "-m", "evenstep", "train", *overrides, f"hydra.run.dir={run}"]
        return subprocess.Popen(command, stdout=log, stderr=log)


def _finish(launcher: subprocess.Popen[bytes], run: Path) -> None:
    if launcher.wait() != 0:
        sys.exit(run.with_suffix(".txt").read_text())


def _trains_on(launcher: subprocess.Popen[bytes], run: Path, rows: int) -> bool:
    """Waits until the metrics have grown so many times, or the launcher has gone."""
    metrics, size = run / "metrics.jsonl", None
    while rows and launcher.poll() is None:
        time.sleep(0.01)
        before, size = size, metrics.stat().st_size if metrics.exists() else 0
        rows -= before is not None and size > before
    return launcher.poll() is None


def _family(launcher: int) -> dict[str, list[int]]:
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, parent = path.read_text().rpartition(")")[2].split()[:2]
            if state != "Z":
                parents[int(path.parent.name)] = int(parent)
    ranks = sorted(pid for pid, parent in parents.items() if parent == launcher)
    workers = sorted(pid for pid, parent in parents.items() if parent in ranks)
    return {"launcher": [launcher], "rank": ranks, "worker": workers}


def _state(run: Path) -> list[Any]:
    last, best = (in_memory(read_checkpoint(run / f"checkpoints/{n}.pt")) for n in ("last", "best"))
    return [last["model"], last["ema"], last["optimizer"]["state"], best["model"]]


def _rows(run: Path) -> list[dict[str, Any]]:
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in row.items() if not k.startswith("perf/")} for row in rows]


if __name__ == "__main__":
    main()
