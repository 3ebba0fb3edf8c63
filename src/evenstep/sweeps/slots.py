"""Runs jobs side by side, each in a process of its own with its own GPUs or share of the cores."""

import multiprocessing
import os
import signal
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from evenstep.checks.job import check_job
from evenstep.config.job import Job, Outcome
from evenstep.config.settings import read_settings
from evenstep.config.snapshot import frozen_code
from evenstep.config.trust import note_as_own
from evenstep.environment import environment
from evenstep.errors import UserError
from evenstep.launch.launcher import run_job
from evenstep.launch.rank import stop_when_orphaned
from evenstep.loaders.feed import usable_cores
from evenstep.signals import STOP_SIGNALS, handling, quit_now, unless_nohup
from evenstep.thread_pools import limit_blas
from evenstep.tracking.output import teeing
from evenstep.tracking.run_folder import RunFolder
from evenstep.user_code import COPY, watch_imports


@dataclass(frozen=True)
class _Running:
    job: Job
    process: Any
    results: Connection
    gpus: list[str]
    number: int


class Slots:
    def __init__(self, jobs: list[Job], total: int | None = None) -> None:
        """Takes a sample of the jobs that will run, and their `total` number."""
        launches = [read_settings(job).launch for job in jobs]
        with environment(jobs[0].env):
            gpus = max(launch.gpus for launch in launches)
            ranks = [launch.ranks for launch in launches]
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        _check_fits(max(ranks), gpus)
        self._gpus, self._variables = gpus, dict(os.environ)  # Hydra sets some while it composes
        self._free_gpus = (visible.split(",") if visible else list(map(str, range(gpus))))[:gpus]
        self._sample = jobs[0]
        self.total = total or len(jobs)
        fitting = max(1, gpus // min(ranks))
        self.count = min(launches[0].slots or fitting, self.total)
        # More slots than fit means that jobs share their GPUs.
        self._free_gpus *= -(-self.count // fitting)
        self.outcomes: list[Outcome] = []
        self.stopped = self._interrupted = False
        self._running: list[_Running] = []
        # A job forks from a process that has imported torch, and so starts in milliseconds.
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["evenstep.sweeps.preload"])

    def __enter__(self) -> "Slots":
        self._cleanup = ExitStack()
        self._cleanup.enter_context(frozen_code(self._sample))
        self._variables[COPY] = os.environ[COPY]
        self._cleanup.enter_context(handling(STOP_SIGNALS, self._on_signal))
        return self

    def __exit__(self, *_error: object) -> None:
        with self._cleanup:
            self._signal_jobs(signal.SIGTERM)
            while self.busy:
                self.wait()

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def has_room_for(self, job: Job) -> bool:
        return len(self._running) < self.count and self._gpus_for(job) is not None

    @property
    def jobs(self) -> list[Job]:
        """Those that are running."""
        return [running.job for running in self._running]

    def check_and_start(self, job: Job) -> None:
        """Waits for room."""
        if self.passes_checks(job):
            while not self.has_room_for(job):
                self.wait()
            self.start(job)

    def passes_checks(self, job: Job) -> bool:
        """A combination that the first checks did not cover fails alone."""
        try:
            check_job(job)
            with environment(job.env):
                _check_fits(read_settings(job).launch.ranks, self._gpus)
        except UserError as error:
            record_failure(job, outcome := Outcome("failed", error=str(error)))
            self._announce(len(self.outcomes) + len(self._running) + 1, job, outcome)
            return False
        return True

    def start(self, job: Job) -> None:
        self.stopped |= job.deadline is not None and time.time() >= job.deadline
        if self.stopped:
            return
        gpus = self._gpus_for(job) or []
        for gpu in gpus:
            self._free_gpus.remove(gpu)
        variables = self._variables | ({"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {})
        if self.count > 1:
            variables["EVENSTEP_CORES"] = str(max(1, usable_cores() // self.count))
        number = len(self.outcomes) + len(self._running) + 1
        print(f"[{number}/{self.total}] started   {job.name}", flush=True)
        ours, theirs = self._context.Pipe()
        env = {k: v for k, v in job.env.items() if not (gpus and k == "CUDA_VISIBLE_DEVICES")}
        own = replace(job, env=env, live=self.count == 1, side_by_side=self.count > 1)
        arguments = own, variables, theirs
        process = self._context.Process(target=_job_process, args=arguments)
        process.start()
        theirs.close()
        self._running.append(_Running(job, process, ours, gpus, number))
        if self.stopped:  # the signal came while it was starting
            self._signal_jobs(signal.SIGTERM)

    def wait(self) -> tuple[Job, Outcome]:
        """Waits for the next job to end."""
        ended = wait([each.process.sentinel for each in self._running])[0]
        running = next(each for each in self._running if each.process.sentinel == ended)
        running.process.join()
        self._running.remove(running)
        self._free_gpus += running.gpus
        job, outcome = running.job, self._outcome(running)
        running.results.close()
        running.process.close()
        record_failure(job, outcome)
        self._announce(running.number, job, outcome)
        return job, outcome

    def wait_at_most(self, seconds: float) -> None:
        if wait([running.process.sentinel for running in self._running], seconds):
            self.wait()

    def _announce(self, number: int, job: Job, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        score = "" if outcome.objective is None else f": {outcome.objective:.4f}"
        cause = f": {outcome.error.splitlines()[0]}" if outcome.error else ""
        print(f"[{number}/{self.total}] {outcome.status:<9} {job.name}{score}{cause}", flush=True)

    def _outcome(self, running: _Running) -> Outcome:
        with suppress(EOFError):
            if running.results.poll():
                return running.results.recv()
        if -(status := running.process.exitcode) in STOP_SIGNALS:
            return Outcome("interrupted")
        error = (
            f"killed by {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"
        )
        folder = RunFolder(Path(running.job.folder))
        if status == 1 and (summary := folder.read_summary()).get("status") == "failed":
            error = summary.get("error", error)  # from its watchdog
        folder.mark_failed(error)
        return Outcome("failed", error=error)

    def _gpus_for(self, job: Job) -> list[str] | None:
        launch, free = read_settings(job).launch, list(dict.fromkeys(self._free_gpus))
        with environment(job.env):
            needed = launch.ranks if launch.gpus else 0
        return free[:needed] if len(free) >= needed else None

    def _on_signal(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT and self._interrupted:
            self._signal_jobs(signal.SIGKILL)
            quit_now()
        self._interrupted |= number == signal.SIGINT
        self.stopped = True
        self._signal_jobs(signal.SIGTERM)

    def _signal_jobs(self, number: int) -> None:
        for running in self._running:
            with suppress(ProcessLookupError):
                os.kill(running.process.pid, number)


def _check_fits(ranks: int, gpus: int) -> None:
    if 0 < gpus < ranks:
        raise UserError(f"launch.nproc={ranks}, but {gpus} GPU(s) are visible. Lower it.")


def record_failure(job: Job, outcome: Outcome) -> None:
    """A job that fails before it has written anything would be missing from the report."""
    folder = RunFolder(Path(job.folder))
    if outcome.status != "failed" or folder.has_metrics() or folder.is_in_use():
        return
    if folder.foreign_file() is not None:
        return
    folder.path.mkdir(parents=True, exist_ok=True)
    folder.write("summary", {"status": "failed", "step": 0, "error": outcome.error})
    if not folder.holds_a_run():
        folder.write("run", job.metadata() | {"facts": {}})
        folder.write_config(job.config)
        note_as_own(folder)


def _job_process(job: Job, variables: dict[str, str], results: Connection) -> None:
    for number in unless_nohup(STOP_SIGNALS):
        signal.signal(number, signal.SIG_DFL)
    os.environ.clear()
    os.environ.update(variables)
    watch_imports()
    multiprocessing.set_start_method(None, force=True)  # the loaders' workers start as usual
    sweep: Any = multiprocessing.parent_process()
    stop_when_orphaned(lambda: not sweep.is_alive())
    if job.side_by_side:
        torch.set_num_threads(usable_cores())
        limit_blas(usable_cores())
    with teeing():
        outcome = run_job(job)
    with suppress(OSError):
        results.send(replace(outcome, error=outcome.error and outcome.error[:2000]))
