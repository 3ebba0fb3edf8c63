"""What must not grow with the dataset, the step or the number of jobs."""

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


def sweep(rounds: int) -> None:
    def seconds(jobs: int) -> float:
        with tempfile.TemporaryDirectory() as folder:
            own = f"seed=range({jobs})", "schedule.length=1batch", f"hydra.sweep.dir={folder}"
            train = [sys.executable, "-m", "evenstep", "train", "--multirun", "launch.slots=1"]
            start = time.perf_counter()
            subprocess.run([*train, *_ONE_STEP, *own], stdout=subprocess.DEVNULL, check=True)
            return time.perf_counter() - start

    each = [(seconds(14) - seconds(2)) / 12 for _ in range(min(rounds, 3))]
    print(
        "\nOne more one-step job in a sweep, composed, checked, run and reported: "
        f"{statistics.median(each):.2f} s ({min(each):.2f} to {max(each):.2f})"
    )
