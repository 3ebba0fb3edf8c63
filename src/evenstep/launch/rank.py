"""The process of one rank, under our launcher or the user's own torchrun."""

import json
import os
import re
import shutil
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from evenstep.errors import SharedError
from evenstep.launch.failures import is_lost_peer, report
from evenstep.signals import STOP_SIGNALS, watch
from evenstep.storage import write_text

if TYPE_CHECKING:
    from torch.distributed import Store

    from evenstep.config.job import Job, Outcome

_SECONDS_TO_SAVE_AS_AN_ORPHAN = 30


def stop_when_orphaned(is_orphan: Callable[[], bool]) -> None:
    """A parent that gets SIGKILL cannot pass it on, so the run watches for that, and saves."""

    def save_and_stop() -> None:
        deadline = threading.Timer(_SECONDS_TO_SAVE_AS_AN_ORPHAN, os._exit, [1])
        deadline.daemon = True
        deadline.start()
        os.kill(os.getpid(), signal.SIGTERM)

    watch(is_orphan, save_and_stop)


def run_rank(make_job: Callable[[], "Job"], error_file: Path | None = None) -> "Outcome":
    """Returns an outcome that all ranks share. If this one alone fails, it exits the process."""
    from torch import distributed as dist

    from evenstep.config.job import Outcome
    from evenstep.distributed.ranks import join, torchrun_store
    from evenstep.experiment.attempt import run_attempt

    shared_store = torchrun_store()
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    if shared_store.check(["evenstep/outcome"]):  # torchrun took exit status 75 for a crash
        return Outcome(**json.loads(shared_store.get("evenstep/outcome")))
    # After a restart, the addresses that the dead ranks left in the store would mislead gloo.
    store = dist.PrefixStore(f"evenstep/{restarts}", shared_store)
    try:
        job = make_job()
        if os.environ["RANK"] == "0":
            shared_store.compare_set("evenstep/folder", "", job.folder)
        ranks = join(job.config["launch"]["device"], store)
        folder = shared_store.get("evenstep/folder").decode()
        if ranks.is_rank_zero and folder != job.folder:  # after a restart
            job.remove_folder_if_empty()
        job = replace(job, folder=folder)
        try:
            outcome = run_attempt(job, ranks)
        except SharedError as error:
            outcome = Outcome("failed", error=report(error) if ranks.is_rank_zero else str(error))
        for number in STOP_SIGNALS:  # torchrun signals the rest when the first rank exits
            signal.signal(number, signal.SIG_IGN)
        shared_store.set("evenstep/outcome", json.dumps(asdict(outcome)))
        ranks.barrier()
        dist.destroy_process_group()
        return outcome
    except Exception as error:
        if is_lost_peer(error):
            cause = re.sub(r"^\[.*?\] | This is typically.*", "", str(error).partition("\n")[0])
            print(f"Rank {os.environ['RANK']} lost another rank: {cause}", file=sys.stderr)
        elif _is_first_to_fail(store):
            message = report(error)
            if error_file is not None:
                write_text(error_file, message)
        sys.stdout.flush()
        os._exit(1)  # tearing the process group down could wait for the others


def _is_first_to_fail(store: "Store") -> bool:
    try:
        return store.add("errors", 1) == 1
    except RuntimeError:
        return True


def main(exchange: Path) -> None:
    if any((exchange / name).exists() for name in ("stop", "outcome.json")):
        return  # restarted after the run had been told to stop
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    message = json.loads((exchange / "job.json").read_text())
    sys.path[:] = message["path"]
    stop_when_orphaned(lambda: os.getppid() != message["launcher"])
    watch((exchange / "stop").exists, lambda: os.kill(os.getpid(), signal.SIGTERM))
    watch(lambda: not exchange.exists(), lambda: os._exit(1))
    is_rank_zero = os.environ["RANK"] == "0"
    if is_rank_zero and (restarts := int(os.environ["TORCHELASTIC_RESTART_COUNT"])):
        (exchange / "error").unlink(missing_ok=True)
        print(f"Restart {restarts} of {os.environ['TORCHELASTIC_MAX_RESTARTS']}.", flush=True)

    from evenstep.config.job import Job

    outcome = run_rank(lambda: Job(**message["job"]), exchange / "error")
    if is_rank_zero:
        write_text(exchange / "outcome.json", json.dumps(asdict(outcome)))
        if os.getppid() != message["launcher"]:
            shutil.rmtree(exchange, ignore_errors=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
