"""Makes torchmetrics objects give, on any number of ranks, the value that one rank gives."""

import itertools
import sys
from typing import Any

import torch

from evenstep.attributes import find_inside
from evenstep.containers import map_tensors, to_device
from evenstep.distributed.ranks import Ranks

State = dict[str, Any]


def metrics_in(task: object) -> dict[str, Any]:
    """The outermost ones, by the name of the attribute that holds them."""
    if "torchmetrics" not in sys.modules:
        return {}
    kinds = sys.modules["torchmetrics"].Metric, sys.modules["torchmetrics"].MetricCollection
    found = find_inside(task, lambda each: isinstance(each, kinds))
    return {path.replace("_modules.", "").lstrip("_"): each for path, each in found.items()}


class HeldMetrics:
    """Follows the objects through one pass, in which each rank updates them with its own records.

    With `in_order`, each batch's state is kept apart, so even the rounding ignores the ranks.
    """

    def __init__(self, task: object, device: torch.device, in_order: bool = False) -> None:
        self.named, self.in_order = metrics_in(task), in_order
        # A wrapper or a collection keeps its state in the metrics inside it.
        inside = [m for each in self.named.values() for m in each.to(device).modules()]
        self._all = [m for m in {id(m): m for m in inside}.values() if hasattr(m, "update_count")]
        self._counts = [each.update_count for each in self._all]
        # For each metric: the first position of a batch, and the state that it added.
        self._parts: list[list[tuple[int, State]]] = [[] for _ in self._all]
        self._seen = [dict.fromkeys(each.metric_state, 0) for each in self._all]
        self._updated: set[int] = set()

    def after_batch(self, start: int) -> None:
        changed = [n for n, m in enumerate(self._all) if m.update_count != self._counts[n]]
        for n in changed:
            part = {}
            for name, value in self._all[n].metric_state.items():
                if isinstance(value, list):
                    part[name] = value[0 if self.in_order else self._seen[n][name] :]
                    self._seen[n][name] = len(value)
                elif self.in_order:
                    part[name] = value.clone()
            self._parts[n].append((start, part))
        for n in changed:  # only now, since a collection's metrics share states
            if self.in_order:
                self._all[n].reset()
            self._counts[n] = self._all[n].update_count

    def merge_on_rank_zero(self, ranks: Ranks) -> None:
        if not self._all:
            return
        for metric, parts in zip(self._all, self._parts, strict=True):
            if parts and not self.in_order:
                parts[0][1].update(
                    {k: v for k, v in metric.metric_state.items() if torch.is_tensor(v)}
                )
        self._updated = {n for n, parts in enumerate(self._parts) if parts}
        if ranks.world_size == 1 and not self.in_order:
            return
        mine = [[(start, part) for start, part in parts if part] for parts in self._parts]
        everyone = ranks.gather(map_tensors(mine, lambda each: each.to("cpu", copy=True)))
        for n, of_ranks in enumerate(zip(*everyone, strict=True)):
            if parts := sorted(itertools.chain(*of_ranks), key=lambda part: part[0]):
                self._updated.add(n)
                _merge(self._all[n], to_device([part for _, part in parts], ranks.device))

    def computed(self) -> dict[str, Any]:
        """For a task with no `metrics` of its own: the value of each one that was updated."""
        values: dict[str, Any] = {}
        for name, metric in self._named_and_updated().items():
            result = metric.compute()
            values |= result if isinstance(result, dict) else {name: result}
        return {name: each for name, each in values.items() if torch.as_tensor(each).numel() == 1}

    def reset(self) -> None:
        for metric in self._named_and_updated().values():
            metric.reset()

    def _named_and_updated(self) -> dict[str, Any]:
        updated = {id(self._all[n]) for n in self._updated}
        return {k: v for k, v in self.named.items() if updated & set(map(id, v.modules()))}


def _merge(metric: Any, parts: list[State]) -> None:
    """Joins the lists itself, and has `sync` reduce the tensors as if each part were a rank's."""
    lists = [name for name, value in metric.metric_state.items() if isinstance(value, list)]
    state: State = {}
    if tensors := [name for name in metric.metric_state if name not in lists]:
        for name in lists:
            setattr(metric, name, [])
        gathered = {
            id(getattr(metric, name)): [part[name] for part in parts if name in part]
            for name in tensors
        }
        metric.sync(
            dist_sync_fn=lambda own, group: gathered.get(id(own), [own]),
            distributed_available=lambda: True,
        )
        state = {name: getattr(metric, name) for name in tensors}
        metric.unsync()
    state |= {name: [each for part in parts for each in part.get(name, ())] for name in lists}
    for name, value in state.items():
        setattr(metric, name, value)
