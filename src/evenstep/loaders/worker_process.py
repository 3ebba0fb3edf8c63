"""Setup of DataLoader workers: signal handling, and how they report errors."""

import fcntl
import io
import os
import re
import signal
import sys
import threading
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from evenstep.attributes import find_inside
from evenstep.errors import UserError
from evenstep.loaders.feed import RecordError, is_out_of_shared_memory
from evenstep.signals import STOP_SIGNALS, when_orphaned
from evenstep.thread_pools import limit_blas

DEAD_WORKER = re.compile(r"DataLoader worker \(pid(?:\(s\))? (\d+)")
SHARED_MEMORY_ADVICE = (
    "the loader's workers ran out of shared memory (/dev/shm).\n"
    "Give it more (docker run --shm-size=8g), lower loader.workers or loader.prefetch, "
    "or set loader.workers=0."
)


@dataclass
class Failure:
    """A worker's error, sent as a value. Raising it in the DataLoader would keep workers alive."""

    kind: type[Exception]
    message: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if isinstance(error, RuntimeError) and is_out_of_shared_memory(error):
            return cls(UserError, SHARED_MEMORY_ADVICE)
        if isinstance(error, UserError):
            return cls(UserError, str(error))
        return cls(RecordError, f"{error}\n\nIn a worker:\n{traceback.format_exc()}")


def data_loader(dataset: Dataset[Any], workers: int, **options: Any) -> DataLoader[Any]:
    """A DataLoader that does no batching or conversion of what the dataset returns."""
    return DataLoader(
        dataset,
        batch_size=None,
        collate_fn=_identity,
        num_workers=workers,
        worker_init_fn=_init_worker,
        generator=torch.Generator(),  # otherwise it would draw from the global generator
        **options,
    )


def _identity(value: Any) -> Any:
    return value


def _init_worker(_worker: int) -> None:
    limit_blas(1)  # as the DataLoader has done for torch
    if opencv := sys.modules.get("cv2"):
        opencv.setNumThreads(0)
    _follow_parent()
    _reopen_files()


def _reopen_files() -> None:
    """A fork shares each open file's offset, so the workers' seeks and reads would mix."""
    dataset = get_worker_info().dataset  # type: ignore[union-attr]
    updated = find_inside(dataset, lambda each: isinstance(each, io.BufferedRandom)).values()
    also = {each.fileno() for each in updated if not each.closed}
    for link in Path("/proc/self/fd").glob("*"):  # other systems spawn their workers
        with suppress(OSError):
            descriptor = int(link.name)
            access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
            if link.is_file() and (access == os.O_RDONLY or descriptor in also):
                own = os.open(link, access)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, descriptor, os.get_inheritable(descriptor))
                os.close(own)


def _follow_parent() -> None:
    """Ignores stop signals that do not come from the parent rank.

    torchrun and Slurm signal every process, but a rank needs its workers until it has saved.
    """
    parent = os.getppid()
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

        def wait_for_parent() -> None:
            while signal.sigwaitinfo(STOP_SIGNALS).si_pid != parent:
                pass
            os._exit(0)

        threading.Thread(target=wait_for_parent, daemon=True).start()
    when_orphaned(lambda: os._exit(1), parent)
