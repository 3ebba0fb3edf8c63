"""A task returns sums.

A sum grows when the same records are repeated, and a mean stays level. Noise can make either look
like the other, so they are compared in rounds, on as many draws on both sides, until one leads.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple

import torch

from evenstep.checks.samples import Sample
from evenstep.config.experiment import Experiment
from evenstep.config.trial import Trial
from evenstep.interfaces import class_name, overrides
from evenstep.refusals import accepted, refuse
from evenstep.training import Task
from evenstep.training.gpu import BATCH_NORMS
from evenstep.training.task import has_batch_loss

# A round counts 1 if the value stays level, and -2 if not. Even a Cauchy sum seldom gets to 10.
_IS_A_MEAN, _IS_A_SUM, _MOST_ROUNDS = 10, -6, 60
_MOST_RETRIES = 3


class _Value(NamedTuple):
    total: float
    weight: float


# Of the records in some slots of a sample, with a seed: the values by the names they are logged as.
_Measure = Callable[[Sequence[int], int], dict[str, _Value]]


class SumsCheck:
    """A value that is zero at first, as an untrained model's accuracy is, is tried again later."""

    def __init__(self, experiment: Experiment, train: Sample, val: Sample | None) -> None:
        self.experiment, self.train, self.val = experiment, train, val
        self.undecided: set[str] = set()
        self.retries = _MOST_RETRIES
        largest, group = train.feed.largest_batch, experiment.pipeline.stream.slicing.group_size
        has_norm = any(isinstance(each, BATCH_NORMS) for each in experiment.model.modules())
        self.few = max(group, 2 if largest >= 8 or has_norm else 1)
        self.repeats = min(max(2 * largest // self.few, 4), 8)  # about what memory is known to hold

    def run(self, searches: bool = False) -> None:
        """With `searches`, it goes through the sample for records whose values are not zero."""
        task, before, self.undecided = self.experiment.task, self.undecided, set()
        if task.mixes_records or has_batch_loss(task) or "sums" in accepted():
            return
        with Trial.of(self.experiment) as trial:
            self._try(self.train, lambda *at: _losses(trial, self.train, *at), before, searches)
            if (val := self.val) is not None and overrides(task, Task, "evaluate"):
                self._try(val, lambda *at: _scores(trial, val, *at), before, searches)

    def retry(self, logged: Mapping[str, float]) -> None:
        """After a validation, for what was zero and is not any more."""
        endings = {name.rpartition("/")[2] for name, value in logged.items() if value}
        if self.retries and any(name.rpartition("/")[2] in endings for name in self.undecided):
            self.retries -= 1
            self.run(searches=True)

    def _try(self, sample: Sample, measure: _Measure, wanted: set[str], searches: bool) -> None:
        last = max(len(sample.records) - self.few, 0) if searches else 0
        decided: set[str] = set()
        for start in range(0, last + 1, self.few) if sample.records else ():
            slots = [each % len(sample.records) for each in range(start, start + self.few)]
            try:
                few = measure(slots, 0)
                open_names = (few.keys() & wanted) - decided if searches else few.keys()
                names = {name for name in open_names if few[name].total}
                self.undecided |= open_names - names
                means = self._means(measure, slots, {name: few[name] for name in names})
            except Exception:  # the task may need gradients or its hooks; a mistake shows later
                return
            for name, (once, repeated) in means.items():
                self._refuse(name, once, repeated)
            decided |= names
            self.undecided -= decided

    def _means(
        self, measure: _Measure, slots: list[int], few: dict[str, _Value]
    ) -> dict[str, tuple[float, float]]:
        """Those that stay level, with what they were for the few records and for the many."""
        many, repeats = measure(slots * self.repeats, 0) if few else {}, self.repeats
        leads = {
            name: 0
            for name, (total, weight) in few.items()
            if many[name].weight >= 2 * weight > 0 or many[name].weight == weight == 1
            if not math.isclose(many[name].total, repeats * total, rel_tol=0.02)
        }
        seeds, means = itertools.count(1), {}
        for _ in range(_MOST_ROUNDS):
            if not leads:
                break
            singles = [measure(slots, next(seeds)) for _ in range(repeats)]
            many = measure(slots * repeats, next(seeds))
            for name in list(leads):
                once = math.fsum(each[name].total for each in singles) / repeats
                growth = abs(many[name].total / once) if once else math.inf
                leads[name] += 1 if 0 < growth < repeats**0.45 else -2
                if leads[name] >= _IS_A_MEAN:
                    means[name] = once, many[name].total
                if name in means or leads[name] <= _IS_A_SUM or abs(growth / repeats - 1) < 0.25:
                    del leads[name]
        return dict(sorted(means.items()))

    def _refuse(self, name: str, once: float, repeated: float) -> None:
        method = "evaluate" if name.startswith("val/") else "loss"
        fix = (
            "return evenstep.training.from_mean(loss, len(labels))."
            if method == "loss" and name.endswith("/loss")
            else "multiply it by the weight, which is usually len(labels).\nA value that is no "
            "mean over records, such as an RMSE or an F1, belongs in the task's `metrics`."
        )
        refuse(
            "sums",
            f"{class_name(self.experiment.task)}.{method} returns a mean for {name}: it is "
            f"{once:.4g} for {self.few} record(s) and {repeated:.4g} for {self.repeats} times as "
            f"many, where a sum would be {once * self.repeats:.4g}. evenstep divides by the "
            'weight itself.\nAdd up with .sum() or reduction="sum", with the count as the weight. '
            f"If you have only the mean, {fix}",
        )


def check_batch_loss_sums(experiment: Experiment, train: Sample) -> None:
    """A contrastive mean grows only with the logarithm of its rows, so a sum is far from it."""
    task: Any = experiment.task
    if not (has_batch_loss(task) and train.records):
        return
    found = []
    with Trial.of(experiment) as trial, suppress(Exception):  # any other mistake shows later
        task, model = trial.task, trial.forward.model
        trial.modes.train()
        with trial.calling(0, autocasts=True):
            rows = task.encode(model, train.small_batch())
            for times in (4, 32):
                repeated = {name: torch.cat([each] * times) for name, each in rows.items()}
                found.append(_Value(*map(float, task.batch_loss(model, repeated)[:2])))
    if len(found) == 2 and found[0].total and found[1].weight > 7 * found[0].weight:
        if 0.5 < found[1].total / found[0].total < 3:
            refuse(
                "sums",
                f"{class_name(task)}.batch_loss returns a mean, which would be divided by its "
                "weight again.\nUse reduction='sum', or return from_mean(loss, weight), with "
                "`from evenstep.training import from_mean`.",
            )


def _losses(trial: Trial, sample: Sample, slots: Sequence[int], seed: int) -> dict[str, _Value]:
    found = {}
    for phase, (loss, weight, sums) in trial.losses(sample.batch(slots), seed).items():
        prefix = "train/" if phase is None else f"train/{phase}/"
        for name, total in {"loss": loss, **sums}.items():
            found[prefix + name] = _Value(float(total), float(weight))
    return found


def _scores(trial: Trial, sample: Sample, slots: Sequence[int], seed: int) -> dict[str, _Value]:
    outputs = dict(trial.evaluate(sample.batch(slots), seed) or {})
    weight = float(torch.as_tensor(outputs.pop("weight", len(slots))).sum())
    return {
        f"val/{name}": _Value(float(value), weight)
        for name, value in outputs.items()
        if isinstance(value, Real) or getattr(value, "ndim", None) == 0
    }
