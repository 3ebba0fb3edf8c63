"""What must not grow with the dataset, the step or the number of jobs."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from measuring import command, compare
from photos import photo_folder

from evenstep import Steps
from evenstep.augment import ResizedCrop
from evenstep.reports.tables import aligned
from evenstep.samplers import PK, Balanced, Mixture, Partial, Sequential, Shuffle, Triplet, Weighted
from evenstep.sources import image_folder

_ONE_STEP = ("dataset.test=null", "launch.nproc=1", "schedule=by_batches")


def _traced(make: Callable[[], Any]) -> tuple[float, float]:
    """The megabytes of Python's and NumPy's that the result holds, and the most on the way."""
    tracemalloc.start()
    result = make()
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del result
    return round(held / 1e6, 2), round(peak / 1e6, 2)


def _samplers(size: int) -> dict[str, Callable[[], Any]]:
    if size > 10**7:
        return {"shuffle": lambda: Shuffle(size, 0)}
    labels, weights = (np.random.default_rng(0).integers(1, 1000, size) for _ in range(2))
    return {
        "shuffle": lambda: Shuffle(size, 0),
        "sequential": lambda: Sequential(size),
        "partial": lambda: Partial(size, 0, size // 10),
        "mixture": lambda: Mixture({"a": size // 10, "b": size - size // 10}, 0),
        "weighted": lambda: Weighted(weights, 0),
        "balanced": lambda: Balanced(labels, 0),
        "pk": lambda: PK(labels, 0, 128),
        "triplet": lambda: Triplet(labels, 0),
        "torch's RandomSampler": lambda: iter(torch.utils.data.RandomSampler(range(size))),
    }


def samplers(_rounds: int) -> None:
    rows = []
    for size in (10**6, 10**7, 10**9):
        for name, make in _samplers(size).items():

            def first_batch(make: Callable[[], Any] = make) -> Any:
                sampler = make()
                is_ours = hasattr(sampler, "records_at")
                return sampler, sampler.records_at(np.arange(8192)) if is_ours else next(sampler)

            seconds = statistics.median(timeit.repeat(first_batch, number=1, repeat=3))
            rows.append([name, size, 1000 * seconds, *_traced(first_batch)])
    print(
        "\n" + aligned(["sampler", "records", "ms to first batch", "MB held", "MB at most"], rows)
    )


def memory(_rounds: int) -> None:
    files, rows = sorted(photo_folder().glob("*/*.jpg")), []
    for count in (1_000, 10_000, 100_000):  # the first only warms up
        with tempfile.TemporaryDirectory() as root:
            Path(root, "class").mkdir()
            for number in range(count):
                Path(root, "class", f"{number:08}.jpg").symlink_to(files[number % len(files)])

            def loaded() -> Steps:
                steps = Steps(image_folder(root), 32, "20batches", augment=ResizedCrop())
                for _ in steps:
                    pass
                return steps

            rows.append([count, *_traced(loaded)])
    print("\n" + aligned(["photos", "MB held", "MB at most"], rows[1:]))


def resume(rounds: int) -> None:
    """The checkpoint's step is set, and its metrics written, rather than trained for hours."""

    def resumed_at(step: int) -> float:
        with tempfile.TemporaryDirectory() as run:
            length = f"schedule.length={step + 9}batches", "launch.time_limit=0.001seconds"
            command("train", *_ONE_STEP, *length, f"hydra.run.dir={run}", status=75)
            last = Path(run, "checkpoints/last.pt")
            torch.save(torch.load(last, weights_only=True) | {"step": step}, last)
            rows = (f'{{"step": {n}, "train/loss": 1.0}}\n' for n in range(0, step, 20))
            Path(run, "metrics.jsonl").write_text("".join(rows))
            start = time.time()
            command("resume", run, status=75)  # its time limit stops it after one step
            return 1000 * (last.stat().st_mtime - start)

    timed = {f"step {step:,}": lambda step=step: resumed_at(step) for step in (10**6, 10)}
    compare("From `resume` to a first step saved, torch imported (ms)", timed, "step 10", rounds)


def _until(sign: str, *arguments: str) -> float:
    """Seconds until a Python command has written to a file that matches this pattern."""
    with tempfile.TemporaryDirectory() as folder:
        start, command = time.perf_counter(), [sys.executable, *arguments]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=folder) as process:
            while not any(path.stat().st_size for path in Path(folder).glob(sign)):
                if process.poll():
                    raise SystemExit(f"{command} failed")
                time.sleep(0.02)
            took = time.perf_counter() - start
            process.terminate()
    return took


def starts(rounds: int) -> None:
    train = "-m", "evenstep", "train", "schedule.log_every=1batch"
    bare = "import torch; torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])"
    grid = *train, "--multirun", "hydra.sweep.dir=sweep", "optimizer.lr=0.01,0.1"
    large = "optimizer.momentum=0.5,0.7,0.8,0.9", "seed=range(25)"
    runs = {
        "train": lambda: _until("run/metrics.jsonl", *train, "hydra.run.dir=run"),
        "torch": lambda: _until("made", "-c", f"{bare}; open('made', 'w').write('yes')"),
    }
    sweeps = {
        "200 jobs": lambda: _until("sweep/*/metrics.jsonl", *grid, *large),
        "2 jobs": lambda: _until("sweep/*/metrics.jsonl", *grid),
    }
    compare("Seconds to the first step", runs, "torch", rounds)
    compare("Seconds to the first step of a sweep", sweeps, "2 jobs", rounds)


def pruning(rounds: int) -> None:
    rows = []
    for seed in range(min(rounds, 3)):
        row: list[object] = [seed]
        for pruner in ("null", "successive_halving"):
            with tempfile.TemporaryDirectory() as folder:
                search = "search=optuna", f"search.seed={seed}", f"search.pruner={pruner}"
                own = f"seed={seed}", "model.width=8", "launch.slots=2", f"hydra.sweep.dir={folder}"
                command("train", "--multirun", *search, *own, "search.trials=16")
                runs = [json.loads(p.read_text()) for p in Path(folder).glob("*/summary.json")]
            finished = (
                each["best"]["val/accuracy"] for each in runs if each["status"] == "finished"
            )
            row += [max(finished), sum(each["step"] for each in runs)]
        rows.append(row)
    headings = ["seed", "full: best", "steps", "pruned: best", "steps"]
    print(f"\nA search of 16 trials on the sample\n{aligned(headings, rows)}")
