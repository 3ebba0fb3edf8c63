"""Exact validation: every record once, over any number of ranks."""

import itertools
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from evenstep.distributed.ranks import Ranks, without_process_group
from evenstep.errors import UserError
from evenstep.interfaces import class_name, original, overrides
from evenstep.loaders.base import Loaded
from evenstep.rng import seed_globals
from evenstep.tracking.media import Kind, kind_of
from evenstep.training.held_metrics import HeldMetrics, metrics_in
from evenstep.training.outputs import Outputs, Sum, joined
from evenstep.training.step_config import StepConfig
from evenstep.training.task import Task, encoded_rows, scores_by_batch_loss, summed_loss

_SECONDS_BETWEEN_VOTES = 0.5


class ValidationInterrupted(Exception):
    """Raised on every rank, when one of them is asked to stop."""


class Scores(NamedTuple):
    numbers: dict[str, float]  # the same on every rank
    media: dict[str, tuple[Kind, Any]]  # on rank 0


@dataclass(frozen=True)
class Validation:
    batches: Callable[[], Iterator[Loaded]]  # this rank's part of one pass
    task: Task
    config: StepConfig
    ranks: Ranks
    split: str = "val"  # what the metrics' names start with
    around: Callable[[], AbstractContextManager[None]] = nullcontext  # this rank's forward passes

    def score(
        self,
        models: Mapping[str, nn.Module],
        stop_requested: Callable[[], bool | None] | None = None,
    ) -> Scores:
        """The metrics of each model, under its prefix. The models and task must be in eval mode."""
        own = original(self.task)
        # One pass over the data serves all models, unless the task adds things up itself.
        passes = (
            [{prefix: each} for prefix, each in models.items()] if metrics_in(own) else [models]
        )
        scores, scoring, evaluate = Scores({}, {}), self, self.task.evaluate
        if scores_by_batch_loss(self.task):
            scoring, evaluate = replace(self, batches=self._whole_batches), self._batch_loss
        for scored in passes:
            held = HeldMetrics(own, self.ranks.device, self.config.exact)
            records, gathered = scoring.gather(scored, evaluate, stop_requested, held)
            held.merge_on_rank_zero(self.ranks)
            with self.ranks.share_errors(crashes=True):
                for prefix, outputs in gathered.items():
                    for name, value in self._metrics(outputs, records, held).items():
                        _add_score(scores, f"{self.split}/{prefix}{name}", value)
            held.reset()
        numbers = self.ranks.broadcast({**scores.numbers, f"{self.split}/records": records})
        return Scores(numbers, scores.media)

    def gather(
        self,
        models: Mapping[str, nn.Module],
        function: Callable[[nn.Module, Any], Any],
        stop_requested: Callable[[], bool | None] | None = None,
        held: HeldMetrics | None = None,
    ) -> tuple[int, dict[str, dict[str, Any]]]:
        """On rank 0: the record count, and what `function` returned on all ranks, joined."""
        ranks, outputs = self.ranks, {prefix: Outputs(self.config.exact) for prefix in models}
        records, batches, unfinished = 0, self.batches(), True
        while unfinished:
            vote_at, has_more = time.monotonic() + _SECONDS_BETWEEN_VOTES, False
            with (
                ranks.share_errors(crashes=True),
                self.around(),
                torch.no_grad(),
                self.config.autocast(ranks.device),
            ):
                for micro_batch, batch in batches:
                    positions = micro_batch.positions
                    records += len(positions)
                    for prefix, model in models.items():
                        seed_globals(self.config.seed, "validation", positions.start, ranks.device)
                        outputs[prefix].add(positions, self._checked(function(model, batch), held))
                    if held is not None:
                        held.after_batch(positions.start)
                    if has_more := time.monotonic() > vote_at:
                        break
            votes = [has_more, bool(stop_requested and stop_requested())]
            unfinished, stop = map(bool, ranks.all_reduce_max([*votes]))
            if unfinished and stop:
                raise ValidationInterrupted

        everyone = ranks.gather((records, {p: each.packed() for p, each in outputs.items()}))
        with ranks.share_errors():
            gathered = {p: joined([each[p] for _, each in everyone]) for p in models if everyone}
        return sum(count for count, _ in everyone), gathered

    def _whole_batches(self) -> Iterator[Loaded]:
        """Each is a list of its micro-batches."""
        for start, parts in itertools.groupby(self.batches(), lambda part: part[0].batch_start):
            loaded = list(parts)
            positions = range(start, loaded[-1][0].positions.stop)
            yield replace(loaded[0][0], positions=positions), loaded

    def _batch_loss(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        task: Any = self.task
        parts = [encoded_rows(task, model, data, len(part.positions)) for part, data in batch]
        rows = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        loss, weight, sums = summed_loss(task, task.batch_loss, model, rows)
        return {"loss": loss, "weight": weight, **sums}

    def _checked(self, outputs: Any, held: HeldMetrics | None) -> Mapping[str, Any]:
        if outputs is None and held is not None and held.named:
            return {}
        if not isinstance(outputs, Mapping):
            raise UserError(
                f"{class_name(self.task)} must return a dict when it evaluates or predicts, "
                f"not a {type(outputs).__name__}.\nFor example: return {{'loss': losses.sum()}}"
            )
        if not overrides(self.task, Task, "metrics") and held is not None:
            if arrays := [name for name, value in outputs.items() if isinstance(value, Sum)]:
                raise self._no_mean(arrays[0])
        return outputs

    def _no_mean(self, name: str) -> UserError:
        return UserError(
            f"the task's output {name} has no mean, and {class_name(self.task)} has no "
            "metrics(outputs) to make numbers of it."
        )

    def _metrics(self, outputs: dict[str, Any], records: int, held: HeldMetrics) -> dict[str, Any]:
        weight = outputs.get("weight", torch.tensor(records)).sum()
        has_metrics = overrides(self.task, Task, "metrics")  # which then gets the rows
        means = {}
        for name, value in outputs.items():
            if not has_metrics and isinstance(value, list):
                raise self._no_mean(name)
            if name != "weight" and not isinstance(value, list):
                if value.ndim == 0 or not has_metrics:
                    means[name] = value.double().sum() / weight
        # Rank 0 alone is here, so a `compute()` of torchmetrics must not wait for the others.
        with without_process_group(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*was called before the ``update``")  # it was merged
            return {**means, **(self.task.metrics(outputs) if has_metrics else held.computed())}


def _add_score(scores: Scores, name: str, value: Any) -> None:
    if (kind := kind_of(value)) is not None:
        scores.media[name] = kind, value
        return
    try:
        scores.numbers[name] = float(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(
            f"the task's metrics gave {name}, which is not one number.\nReturn a number, or else "
            "a text, a PIL image, a matplotlib figure or a table as a list of dicts."
        ) from error
