"""Starts real processes, and watches them."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from evenstep.config.job import Outcome

HERE = Path(__file__).parent
TOY = (f"--config-dir={HERE / 'conf'}", "experiment=toy")
EVENSTEP = (sys.executable, "-m", "evenstep")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1")
STANDALONE = (*TORCHRUN, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")


class Process:
    """Its output goes to a file. Its descendants carry a mark, by which they are found."""

    def __init__(self, *command, **variables):
        self.mark = f"{os.getpid()}-{time.monotonic_ns()}"
        self.log = Path(f"output-{self.mark}.txt").absolute()
        variables |= {"PYTHONPATH": str(HERE.parent), "TOY_MARK": self.mark}
        with self.log.open("w") as log:
            self.popen = subprocess.Popen(
                list(map(str, command)), stdout=log, stderr=log, env=os.environ | variables
            )

    @property
    def output(self):
        return self.log.read_text()

    def finish(self, status=0, seconds=300):
        try:
            assert self.popen.wait(seconds) == status or status is None, self.output
        finally:
            self.popen.kill()
        wait_until(lambda: not self.family(), 45)
        return self.output

    def family(self):
        return [pid for pid, env in _environments() if f"TOY_MARK={self.mark}".encode() in env]

    def wait_until(self, condition):
        wait_until(lambda: condition() or self.popen.poll() is not None)
        assert condition(), self.output


def _environments():
    for path in Path("/proc").glob("[0-9]*/environ"):
        try:
            yield int(path.parent.name), path.read_bytes().split(b"\0")
        except OSError:
            continue


def wait_until(condition, seconds=180):
    give_up = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.02)


def has_rows(run, count=1):
    path = Path(run) / "metrics.jsonl"
    return lambda: path.exists() and path.read_bytes().count(b"\n") >= count


def seen(name):
    """For each step, the (record, noise) pairs that the ranks trained on, in order."""
    files = sorted(Path(name).parent.glob(f"{Path(name).name}.[0-9]"))
    ranks = [list(map(json.loads, file.read_text().splitlines())) for file in files]
    return [[pair for batch in step for pair in batch] for step in zip(*ranks, strict=True)]


def records(name):
    return [[int(record) for record, _ in step] for step in seen(name)]


def tell_own_gpus(_job, variables, results):
    results.send(Outcome("finished", error=variables["CUDA_VISIBLE_DEVICES"]))
