"""The process of one rank, under our launcher or the user's own torchrun."""

import json
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from evenstep.errors import SharedError, StorageError
from evenstep.imports import import_torch
from evenstep.launch.failures import append_to_log, is_lost_peer, report
from evenstep.signals import STOP_SIGNALS, watch
from evenstep.storage import write_text
from evenstep.user_code import watch_imports

if TYPE_CHECKING:
    from torch.distributed import Store

    from evenstep.config.job import Job, Outcome
    from evenstep.distributed.ranks import Ranks

_SECONDS_TO_SAVE_AS_AN_ORPHAN = 30


def stop_when_orphaned(is_orphan: Callable[[], bool]) -> None:
    """A parent that gets SIGKILL cannot pass it on, so the run watches for that, and saves."""

    def save_and_stop() -> None:
        deadline = threading.Timer(_SECONDS_TO_SAVE_AS_AN_ORPHAN, os._exit, [1])
        deadline.daemon = True
        deadline.start()
        os.kill(os.getpid(), signal.SIGTERM)

    watch(is_orphan, save_and_stop)


def do_job(job: "Job", ranks: "Ranks", on_hang: Callable[[Exception], None]) -> "Outcome":
    from evenstep.distributed.ranks import Crashed
    from evenstep.runs.attempt import run_attempt
    from evenstep.tools.predict import predict

    try:
        if job.replay is not None:
            from evenstep.tools.replay import replay

            return replay(job, ranks)
        return run_attempt(job, ranks, on_hang) if job.predict is None else predict(job, ranks)
    except Crashed as error:
        error.raise_on_its_rank(ranks)


def run_rank(make_job: Callable[[], "Job"], exchange: Path | None = None) -> "Outcome":
    """Returns an outcome that all ranks share. If this one alone fails, it exits the process.

    `exchange` is the folder of our launcher. Without it, this is the user's own torchrun.
    """
    from torch import distributed as dist

    from evenstep.config.job import Outcome
    from evenstep.config.settings import read_settings
    from evenstep.distributed.ranks import join, torchrun_store
    from evenstep.launch.callbacks import with_job_callbacks
    from evenstep.launch.handshake import agree_on_attempt

    shared_store = torchrun_store()
    if shared_store.check(["evenstep/outcome"]):  # torchrun took exit status 75 for a crash
        return Outcome(**json.loads(shared_store.get("evenstep/outcome")))
    # After a restart, the addresses that the dead ranks left in the store would mislead gloo.
    place = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    number = agree_on_attempt(dist.PrefixStore("evenstep", shared_store), *place)
    store = dist.PrefixStore(f"evenstep/{number}", shared_store)
    failure = _Failure(store, shared_store, exchange)

    def attempt() -> Outcome:
        try:
            return do_job(job, ranks, failure.exit_hung)
        except SharedError as error:
            return Outcome("failed", error=report(error) if ranks.is_rank_zero else str(error))

    try:
        job = make_job()
        os.environ.update(job.env)  # before CUDA starts
        if os.environ["RANK"] == "0":
            shared_store.compare_set("evenstep/folder", "", job.folder)
        ranks = join(read_settings(job).launch.joining, store)
        failure.folder = shared_store.get("evenstep/folder").decode()
        if ranks.is_rank_zero and failure.folder != job.folder:  # after a restart
            job.remove_folder_if_empty()
        job = replace(job, folder=failure.folder)
        calls_back = ranks.is_rank_zero and exchange is None  # our launcher does so itself
        outcome = with_job_callbacks(job, attempt) if calls_back else attempt()
        for number in STOP_SIGNALS:  # torchrun signals the rest when the first rank exits
            signal.signal(number, signal.SIG_IGN)
        shared_store.set("evenstep/outcome", json.dumps(asdict(outcome)))
        ranks.barrier()
        dist.destroy_process_group()
        ranks.host_group = None  # which joins gloo's threads. One that outlives Python aborts
        return outcome
    except Exception as error:
        failure.exit(error)


@dataclass
class _Failure:
    """Of all the errors that one failure causes on the ranks, only the first is shown."""

    store: "Store"  # of this attempt
    shared_store: "Store"  # of all attempts
    exchange: Path | None
    folder: str | None = None

    def exit_hung(self, error: Exception) -> NoReturn:
        self.exit(error, hung=True)

    def exit(self, error: Exception, hung: bool = False) -> NoReturn:
        if not is_lost_peer(error):
            if self._count("errors", 1) == 1:
                self._report(error)
                if hung:
                    self._tell_launcher("hung", "")
        elif self._count("errors", 0) == 0 and self._count("lost", 1) == 1:
            text = f"Rank {os.environ['RANK']} lost its connection to another rank: {error}\n"
            sys.stderr.write(text)
            append_to_log(self.folder, text)
            self._tell_launcher("lost", text)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # tearing the process group down could wait for the others

    def _report(self, error: Exception) -> None:
        message = report(error, self.folder)
        self._tell_launcher("error", message)
        if isinstance(error, StorageError):  # with an outcome, the ranks do not start again
            outcome = json.dumps({"status": "failed", "error": message})
            self.shared_store.set("evenstep/outcome", outcome)
            self._tell_launcher("outcome.json", outcome)

    def _tell_launcher(self, name: str, text: str) -> None:
        if self.exchange is not None:
            with suppress(OSError):
                write_text(self.exchange / name, text)

    def _count(self, name: str, amount: int) -> int:
        try:
            return self.store.add(name, amount)
        except RuntimeError:  # the store has gone too, so speak rather than stay silent
            return amount


def main(exchange: Path) -> None:
    if any((exchange / name).exists() for name in ("stop", "outcome.json")):
        return  # restarted after the run had been told to stop
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    message = json.loads((exchange / "job.json").read_text())
    restarts, deadline = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), message["job"]["deadline"]
    if restarts and deadline is not None and time.time() >= deadline:
        return
    sys.path[:] = message["path"]
    watch_imports()
    (exchange / f"pid-{os.getpid()}").touch()
    stop_when_orphaned(lambda: os.getppid() != message["launcher"])
    watch((exchange / "stop").exists, lambda: os.kill(os.getpid(), signal.SIGTERM))
    watch(lambda: not exchange.exists(), lambda: os._exit(1))
    is_rank_zero = os.environ["RANK"] == "0"

    import_torch()
    from evenstep.config.job import Job
    from evenstep.tracking.output import teeing

    with teeing():
        if is_rank_zero and restarts:
            for name in ("error", "hung"):
                (exchange / name).unlink(missing_ok=True)
            print(f"Restart {restarts} of {os.environ['TORCHELASTIC_MAX_RESTARTS']}.", flush=True)
        outcome = run_rank(lambda: Job(**message["job"]), exchange)
    if is_rank_zero:
        write_text(exchange / "outcome.json", json.dumps(asdict(outcome)))
        if os.getppid() != message["launcher"]:
            shutil.rmtree(exchange, ignore_errors=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
