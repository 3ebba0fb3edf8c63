"""Runs a job: as a rank of the user's own torchrun, in this process, or on ranks that it starts."""

import json
import logging
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from evenstep.checks.job import check_job
from evenstep.config.job import Job, Outcome
from evenstep.config.settings import LaunchConfig, read_settings
from evenstep.distributed.ranks import join, under_torchrun
from evenstep.environment import environment
from evenstep.errors import UserError
from evenstep.launch.callbacks import with_job_callbacks
from evenstep.launch.failures import report
from evenstep.launch.rank import do_job, run_rank, stop_when_orphaned
from evenstep.loaders.feed import usable_cores
from evenstep.signals import STOP_SIGNALS, handling, quit_now
from evenstep.tracking.output import teeing
from evenstep.tracking.run_folder import RunFolder

_NOT_STARTED = "Stopped before training began."
_SECONDS_BEFORE_SIGKILL = 5  # for the ranks that outlive a failed one
# Otherwise glibc keeps the memory of each block that FSDP has gathered and freed.
_RETURN_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**20)}
_ADVICE: dict[int, str] = {
    signal.SIGKILL: "If memory ran out, set a smaller micro_batch_size.",
    signal.SIGABRT: "Its own output is above. NCCL also aborts a rank that has waited for "
    "launch.collective_timeout: to see which rank is stuck, set a shorter launch.stall_limit.",
}


class _StoppedEarly(BaseException):
    pass


@teeing()  # so that a closed terminal or `| head` does not end the run
def start_run(compose_jobs: Callable[[], list[Job]]) -> int:
    """Returns the exit status. There is one job, or none if Hydra only printed, as for `--cfg`."""
    if under_torchrun():
        agent, world_size = os.getppid(), int(os.environ["WORLD_SIZE"])
        stop_when_orphaned(lambda: os.getppid() != agent)
        return run_rank(lambda: _checked(compose_jobs()[0], world_size)).exit_status
    return max((run_job(_checked(job)).exit_status for job in compose_jobs()), default=0)


def _checked(job: Job, world_size: int | None = None) -> Job:
    try:
        if check_job(job, world_size).search is not None and job.sweep is None:
            print("Note: This is one run. To search over search.space, add --multirun.")
    except UserError:
        job.remove_folder_if_empty()
        raise
    return job


def run_job(job: Job) -> Outcome:
    """Reports an error rather than raising it."""
    try:
        with environment(job.env):  # before anything asks CUDA about its devices
            return with_job_callbacks(job, lambda: _run(job))
    except _StoppedEarly:
        print(_NOT_STARTED)
        return Outcome("interrupted")
    except Exception as error:
        return Outcome("failed", error=report(error, job.folder))


def _run(job: Job) -> Outcome:
    settings = read_settings(job)
    launch = settings.launch
    launch.joining.device_of(launch.ranks - 1)
    if launch.ranks > 1 or launch.max_restarts:
        shards_ram = settings.parallel.kind == "fsdp" and not launch.gpus
        with environment({**_RETURN_FREED_MEMORY, **os.environ} if shards_ram else {}):
            return _Launcher(job, launch).run()
    if threads := job.env.get("OMP_NUM_THREADS"):  # torch read the variable when it was imported
        torch.set_num_threads(int(threads))
    with handling(STOP_SIGNALS, _stop_early):
        return do_job(job, join(launch.joining, None), _exit_hung)


def _killed(rank: int, number: int) -> str:
    error = (
        f"rank {rank} was killed by {signal.Signals(number).name}.\n"
        f"{_ADVICE.get(number, 'Its own output is above.')} With launch.max_restarts, a run "
        "resumes from its checkpoint."
    )
    print(f"Error: {error}", file=sys.stderr)
    return error


def _exit_hung(error: Exception) -> None:
    report(error)
    sys.stdout.flush()
    os._exit(1)


def _stop_early(_number: int, _frame: object) -> None:
    raise _StoppedEarly


class _Launcher:
    """It shares a folder with the ranks: it writes `job.json` and `stop`, they `outcome.json`."""

    def __init__(self, job: Job, launch: LaunchConfig) -> None:
        self.job, self.launch = job, launch
        self.exchange = Path(tempfile.mkdtemp(prefix="evenstep-"))
        self.interrupted = False
        self.error: BaseException | None = None

    def run(self) -> Outcome:
        threads = os.environ.get("OMP_NUM_THREADS", max(1, usable_cores() // self.launch.ranks))
        variables = {"OMP_NUM_THREADS": str(threads), "TORCH_CPP_LOG_LEVEL": "ERROR"}
        variables["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = str(_SECONDS_BEFORE_SIGKILL)
        try:
            message = {"job": asdict(self.job), "path": sys.path, "launcher": os.getpid()}
            (self.exchange / "job.json").write_text(json.dumps(message))
            # In the main thread, torchrun would catch SIGTERM and kill the ranks before they save.
            agent = threading.Thread(target=self._start_ranks, daemon=True)
            with environment(variables), handling(STOP_SIGNALS, self._on_signal):
                agent.start()
                while agent.is_alive():
                    agent.join(0.1)
                    if self._has_failed_to_stop():
                        self._kill_ranks()
            return self._outcome()
        finally:
            shutil.rmtree(self.exchange, ignore_errors=True)

    def _has_failed_to_stop(self) -> bool:
        is_late = self.job.deadline is not None and time.time() >= self.job.deadline
        return (is_late or (self.exchange / "stop").exists()) and (self.exchange / "hung").exists()

    def _kill_ranks(self) -> None:
        """torchrun would wait 30 seconds more for a rank that obeys no signal."""
        for path in self.exchange.glob("pid-*"):
            with suppress(OSError):
                os.waitid(os.P_PID, pid := int(path.name[4:]), os.WEXITED | os.WNOHANG | os.WNOWAIT)
                os.kill(pid, signal.SIGKILL)  # only if it is still our child
            path.unlink()

    def _start_ranks(self) -> None:
        from torch.distributed import launcher

        logging.disable(logging.ERROR)  # the ranks say what went wrong, and more briefly
        config = launcher.LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=self.launch.ranks,
            run_id=self.exchange.name,
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            max_restarts=self.launch.max_restarts,
            logs_specs=self._logs(),
        )
        try:
            rank = ("-m", "evenstep.launch.rank", str(self.exchange))
            launcher.elastic_launch(config, sys.executable)(*rank)
        except Exception as error:
            self.error = error
        finally:
            logging.disable(logging.NOTSET)

    def _logs(self) -> Any:
        from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs

        return DefaultLogsSpecs(log_dir=str(self.exchange / "logs"))

    def _on_signal(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT and self.interrupted:
            shutil.rmtree(self.exchange, ignore_errors=True)  # which tells the ranks to quit too
            quit_now()
        self.interrupted |= number == signal.SIGINT
        (self.exchange / "stop").touch()

    def _outcome(self) -> Outcome:
        if (reported := self.exchange / "outcome.json").exists():
            return Outcome(**json.loads(reported.read_text()))
        deaths = sorted(getattr(self.error, "failures", {}).items(), key=lambda d: d[1].timestamp)
        signals = {-death.exitcode: rank for rank, death in deaths[::-1] if death.exitcode < 0}
        # Under NCCL the peers of a killed rank go on waiting, and then report only that they hang.
        first = -deaths[0][1].exitcode if deaths and (self.exchange / "hung").exists() else 0
        if first > 0 and first not in STOP_SIGNALS and not (self.exchange / "stop").exists():
            error = _killed(deaths[0][0], first)
        elif (raised := self.exchange / "error").exists():
            error = raised.read_text()
        elif (self.exchange / "stop").exists() or (signals and signals.keys() <= {*STOP_SIGNALS}):
            print(_NOT_STARTED)
            return Outcome("interrupted")
        elif signals:
            number = min(signals, key=lambda number: number in STOP_SIGNALS)
            error = _killed(signals[number], number)
        elif (lost := self.exchange / "lost").exists():
            error = lost.read_text()
        else:
            error = report(
                self.error or RuntimeError("the ranks exited without reporting a result")
            )
        RunFolder(Path(self.job.folder)).mark_failed(error)
        return Outcome("failed", error=error)
