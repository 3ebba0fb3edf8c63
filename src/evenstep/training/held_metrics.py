"""Makes torchmetrics objects give, on any number of ranks, the value that one rank gives."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch

from evenstep.attributes import find_inside
from evenstep.distributed.ranks import Ranks
from evenstep.errors import SharedError


def metrics_in(task: object) -> list[Any]:
    if "torchmetrics" not in sys.modules:
        return []
    kind = sys.modules["torchmetrics"].Metric
    found = find_inside(task, lambda each: isinstance(each, kind)).values()
    # A wrapper keeps its state in the metrics inside it.
    return list(
        {id(m): m for each in found for m in each.modules() if isinstance(m, kind)}.values()
    )


def move_states_to_rank_zero(metrics: list[Any], ranks: Ranks) -> None:
    """For metrics that `evaluate` has updated, each rank with its own records."""
    merged = []
    for metric in metrics if ranks.world_size > 1 else ():
        updated = ranks.all_gather(metric.update_called)
        if not any(updated):
            continue
        lists = [name for name, value in metric.metric_state.items() if isinstance(value, list)]
        if lists and not all(updated):
            raise SharedError(
                f"the task's {type(metric).__name__} was updated on some ranks only, and "
                "torchmetrics cannot merge that.\nLower val_batch_size, so that each has a batch."
            )
        metric.sync()
        merged.append((metric, metric.metric_state, lists))
        metric.unsync()
    for metric, state, lists in merged:  # only now, since a collection's metrics share states
        if not ranks.is_rank_zero:
            metric.reset()
            continue
        for name, value in state.items():
            setattr(metric, name, [value] if name in lists and torch.is_tensor(value) else value)


@contextmanager
def without_sync(ranks: Ranks) -> Iterator[None]:
    """Rank 0 alone calls `metrics`, so a `compute()` in it must not wait for the other ranks."""
    if ranks.world_size == 1 or find_spec("torchmetrics") is None:
        yield
        return
    from torchmetrics import Metric  # its class, since the task may make the object on the spot

    sync = Metric.sync
    Metric.sync = lambda *_, **__: None
    try:
        yield
    finally:
        Metric.sync = sync
