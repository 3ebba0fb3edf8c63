"""Exact validation: every record once, over any number of ranks."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from evenstep.distributed.ranks import Ranks
from evenstep.errors import UserError
from evenstep.interfaces import class_name, original, overrides
from evenstep.loaders.base import Loaded
from evenstep.rng import seed_globals
from evenstep.training.held_metrics import metrics_in, move_states_to_rank_zero, without_sync
from evenstep.training.step_config import StepConfig
from evenstep.training.task import Task

Outputs = dict[str, torch.Tensor]

_SECONDS_BETWEEN_VOTES = 0.5


class ValidationInterrupted(Exception):
    """Raised on every rank, when one of them is asked to stop."""


@dataclass(frozen=True)
class Validation:
    batches: Callable[[], Iterator[Loaded]]  # this rank's part of one pass
    task: Task
    config: StepConfig
    ranks: Ranks
    split: str = "val"

    def score(
        self, models: Mapping[str, nn.Module], stop_requested: Callable[[], bool] | None = None
    ) -> dict[str, float]:
        """The metrics of each model, under its prefix. The same on every rank.

        The models and the task must be in eval mode.
        """
        held = metrics_in(original(self.task))
        # One pass over the data serves all models, unless the task adds things up itself.
        passes = [{prefix: each} for prefix, each in models.items()] if held else [models]
        metrics: dict[str, float] = {}
        for scored in passes:
            records, gathered = self.gather(scored, self.task.evaluate, stop_requested)
            move_states_to_rank_zero(held, self.ranks)
            with self.ranks.share_errors():
                if self.ranks.is_rank_zero:
                    for prefix, outputs in gathered.items():
                        for name, value in self._metrics(outputs, records).items():
                            metrics[f"{self.split}/{prefix}{name}"] = float(value)
        return self.ranks.broadcast({**metrics, f"{self.split}/records": records})

    def gather(
        self,
        models: Mapping[str, nn.Module],
        function: Callable[[nn.Module, Any], Any],
        stop_requested: Callable[[], bool] | None = None,
    ) -> tuple[int, dict[str, Outputs]]:
        """The record count, and what `function` returns: numbers summed, rows in record order."""
        records, results, batches, unfinished = 0, [], self.batches(), True
        while unfinished:
            vote_at, has_more = time.monotonic() + _SECONDS_BETWEEN_VOTES, False
            with (
                self.ranks.share_errors(),
                torch.no_grad(),
                self.config.autocast(self.ranks.device),
            ):
                for micro_batch, batch in batches:
                    start = micro_batch.positions.start
                    records += len(micro_batch.positions)
                    for prefix, model in models.items():
                        seed_globals(self.config.seed, "validation", start, self.ranks.device)
                        results.append((start, prefix, self._on_host(function(model, batch))))
                    if has_more := time.monotonic() > vote_at:
                        break
            unfinished, stop = map(
                bool,
                self.ranks.all_reduce_max([has_more, bool(stop_requested and stop_requested())]),
            )
            if unfinished and stop:
                raise ValidationInterrupted

        everyone = self.ranks.all_gather((records, results))
        parts: dict[str, dict[str, list[torch.Tensor]]] = {p: defaultdict(list) for p in models}
        in_order = sorted((each for _, theirs in everyone for each in theirs), key=lambda r: r[0])
        for _, prefix, outputs in in_order:
            for name, value in outputs.items():
                parts[prefix][name].append(value)
        joined = {p: {name: _join(values) for name, values in parts[p].items()} for p in parts}
        return sum(count for count, _ in everyone), joined

    def _on_host(self, outputs: Any) -> Outputs:
        if not isinstance(outputs, Mapping):
            raise UserError(
                f"{class_name(self.task)} must return a dict when it evaluates or predicts, "
                f"not a {type(outputs).__name__}.\nFor example: return {{'loss': losses.sum()}}"
            )
        return {
            name: value.to("cpu", copy=True)
            if isinstance(value, torch.Tensor)
            else torch.tensor(value, dtype=torch.float64)
            for name, value in outputs.items()
        }

    def _metrics(self, outputs: Outputs, records: int) -> dict[str, Any]:
        weight = outputs.get("weight", torch.tensor(records)).sum()
        has_metrics = overrides(self.task, Task, "metrics")  # which then gets the rows
        means = {
            name: value.double().sum() / weight
            for name, value in outputs.items()
            if name != "weight" and (value.ndim == 0 or not has_metrics)
        }
        if not has_metrics:
            return means
        with without_sync(self.ranks):
            return {**means, **self.task.metrics(outputs)}


def _join(values: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(values).double().sum() if values[0].ndim == 0 else torch.cat(values)
