"""Numbers the starts of a run's ranks, so that all of them use the same keys of torchrun's store.

torchrun's own count of restarts will not do. Each node keeps its own, and one whose ranks were
still alive restarts them without counting. The store outlives them all, with its old keys.
"""

import time
import uuid

from torch.distributed import Store

from evenstep.errors import UserError

_SECONDS_BETWEEN_LOOKS = 0.01


def agree_on_attempt(store: Store, rank: int, world_size: int) -> int:
    """Every rank calls it. Each gets the same number, which no earlier start has had."""
    if rank == 0:
        attempt = store.add("attempts", 1)
        _welcome(store, attempt, set(range(1, world_size)))
        return attempt
    greeting = uuid.uuid4().hex  # so that no answer to an earlier process fits
    store.set(f"hello/{rank}", greeting)
    attempt = int(store.get(f"welcome/{greeting}"))
    store.set(f"joined/{attempt}/{rank}", "")
    return attempt


def _welcome(store: Store, attempt: int, missing: set[int]) -> None:
    """A greeting may be a dead process's, so it answers each until that rank has joined."""
    deadline = time.monotonic() + store.timeout.total_seconds()  # type: ignore[attr-defined]
    while missing := {rank for rank in missing if not store.check([f"joined/{attempt}/{rank}"])}:
        if time.monotonic() > deadline:
            raise UserError(f"rank {min(missing)} has not started. Look at its node's output.")
        for rank in missing:
            if store.check([f"hello/{rank}"]):
                store.set(f"welcome/{store.get(f'hello/{rank}').decode()}", str(attempt))
        time.sleep(_SECONDS_BETWEEN_LOOKS)
