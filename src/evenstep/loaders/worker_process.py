"""What happens inside a DataLoader worker, besides reading."""

import os
import signal
import threading
import traceback
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from evenstep.errors import UserError
from evenstep.loaders.feed import RecordError, is_out_of_shared_memory
from evenstep.signals import STOP_SIGNALS, when_orphaned

SHARED_MEMORY_ADVICE = (
    "the loader's workers ran out of shared memory (/dev/shm).\n"
    "Give it more (docker run --shm-size=8g), lower loader.workers or loader.prefetch, "
    "or set loader.workers=0."
)


@dataclass
class Failure:
    """An error as a value: raised inside the DataLoader, it would keep the workers alive."""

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
    """One that passes on whatever the dataset gives, as it is."""
    return DataLoader(
        dataset,
        batch_size=None,
        collate_fn=_as_it_is,
        num_workers=workers,
        worker_init_fn=_obey_only_the_parent,
        generator=torch.Generator(),  # or starting it would draw from the global one
        **options,
    )


def _as_it_is(value: Any) -> Any:
    return value


def _obey_only_the_parent(_worker: int) -> None:
    """torchrun and Slurm signal every process, but a rank needs its workers until it has saved."""
    parent = os.getppid()
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

        def wait_for_parent() -> None:
            while signal.sigwaitinfo(STOP_SIGNALS).si_pid != parent:
                pass
            os._exit(0)

        threading.Thread(target=wait_for_parent, daemon=True).start()
    when_orphaned(lambda: os._exit(1), parent)
