"""What each of Determined's keys means here."""

import math
from typing import Any

from evenstep.config.determined.read import Range, Source
from evenstep.errors import UserError

_LEARNING_RATES = ("learning_rate", "lr", "base_lr", "base_learning_rate", "initial_lr")
_LENGTHS = {
    "length": "searcher.max_length",
    "validate_every": "min_validation_period",
    "checkpoint_every": "min_checkpoint_period",
    "log_every": "scheduling_unit",
}
_DEFAULT_SCHEDULING_UNIT = 100
_DEFAULT_MAX_RESTARTS = 5


class Conversion:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.config: dict[str, Any] = {}
        self.remarks: list[str] = []
        self._ranges: dict[str, Range] = {}
        # This many of Determined's batches make one of our steps.
        self._aggregation = source.count("optimizations.aggregation_frequency", 1) or 1
        self._slots = source.count("resources.slots_per_trial")
        self._batch = source.hyperparameter("hyperparameters.global_batch_size")
        self._schedule()
        self._batch_size()
        self._learning_rate()
        self._metric()
        self._set("seed", source.count("reproducibility.experiment_seed"))
        self._set("launch.nproc", self._slots or 1)
        restarts = source.count("max_restarts")
        self._set("launch.max_restarts", _DEFAULT_MAX_RESTARTS if restarts is None else restarts)
        self._sweep()

    def _set(self, key: str, value: Any) -> None:
        if isinstance(value, Range):
            self._ranges[key], value = value, value.grid[len(value.grid) // 2]
        if value is not None:
            *above, name = key.split(".")
            node = self.config
            for each in above:
                node = node.setdefault(each, {})
            node[name] = value

    def _schedule(self) -> None:
        source = self.source
        lengths = {ours: source.length(theirs) for ours, theirs in _LENGTHS.items()}
        lengths["length"] = lengths["length"] or self._max_time()
        lengths["log_every"] = lengths["log_every"] or (_DEFAULT_SCHEDULING_UNIT, "batches")
        epoch = source.count("records_per_epoch") or None
        counts_epochs = any(each and each[0] and each[1] == "epochs" for each in lengths.values())
        kind = "by_records" if epoch else "by_dataset" if counts_epochs else "by_batches"
        self.config["defaults"] = [{"override /schedule": kind}, {"override /lr": "constant"}]
        self._set("schedule.records_per_epoch", epoch)
        if kind == "by_dataset":
            self.remarks.append("With no records_per_epoch, an epoch is the training set's length.")
        if lengths["length"] is None:
            del lengths["length"]
            self.remarks.append("The file gives no length, so set schedule.length yourself.")
        elif lengths["length"][0] == 0:
            raise source.refusal("searcher.max_length", "above zero")
        durations = {name: self._duration(length) for name, length in lengths.items()}

        policy = source.take("checkpoint_policy")
        if policy not in (None, "best", "all", "none"):
            raise source.refusal("checkpoint_policy", "best, all or none")
        if policy == "all" and durations["checkpoint_every"] == "never":
            durations["checkpoint_every"] = durations["validate_every"]
        elif policy == "all" and durations["checkpoint_every"] != durations["validate_every"]:
            self.remarks.append("checkpoint_policy: saves follow min_checkpoint_period alone.")
        elif policy == "none":
            self.remarks.append("checkpoint_policy: best.pt is written whatever the policy.")
        for name, duration in durations.items():
            self._set(f"schedule.{name}", duration)
        self._set("schedule.validate_first", source.switch("perform_initial_validation"))

    def _max_time(self) -> tuple[int, str] | None:
        """Newer configs give a searcher's length this way."""
        unit = self.source.peek("searcher.time_metric")
        known = {"batches": "batches", "batch": "batches", "steps_completed": "batches"}
        known |= {"epochs": "epochs", "epoch": "epochs", "records": "records"}
        if not isinstance(unit, str) or unit not in known:
            return None
        self.source.take("searcher.time_metric")
        count = self.source.count("searcher.max_time", 1)
        return None if count is None else (count, known[unit])

    def _duration(self, length: tuple[int, str] | None) -> str:
        if length is None or length[0] == 0:
            return "never"
        count, unit = length
        if unit != "batches":
            return f"{count}{unit}"
        if count % self._aggregation and isinstance(self._batch, int):
            return f"{count * self._batch}records"
        return f"{math.ceil(count / self._aggregation)}batches"

    def _batch_size(self) -> None:
        batch, times = self._batch, self._aggregation
        if batch is None:
            self.remarks.append("The file gives no global_batch_size, so set batch_size yourself.")
            return
        sizes = [*batch.grid, *(batch.interval or ())] if isinstance(batch, Range) else [batch]
        if not all(size >= 1 and size == int(size) for size in sizes):
            raise self.source.refusal("hyperparameters.global_batch_size", "whole, and above zero")
        if isinstance(batch, Range):
            ends = batch.interval and (
                int(batch.interval[0]) * times,
                int(batch.interval[1]) * times,
            )
            self._set("batch_size", Range([int(n) * times for n in batch.grid], ends, batch.is_log))
        else:
            self._set("batch_size", int(batch) * times)
        if times > 1:
            self._set("micro_batch_size", math.ceil(min(sizes) / (self._slots or 1)))
            self.remarks.append(
                f"aggregation_frequency: {times} of Determined's batches are one step here, so "
                "batch_size is that many times larger, and counts of batches smaller."
            )

    def _learning_rate(self) -> None:
        keys = [
            f"hyperparameters.{n}{name}" for n in ("", "optimizer.") for name in _LEARNING_RATES
        ]
        if (
            key := next((each for each in keys if self.source.peek(each) is not None), None)
        ) is None:
            self.remarks.append("The file names no learning rate, so set optimizer.lr yourself.")
            return
        self._set("optimizer.lr", self.source.hyperparameter(key))

    def _metric(self) -> None:
        theirs = self.source.take("searcher.metric")
        smaller_is_better = self.source.switch("searcher.smaller_is_better") is not False
        if theirs is None:
            return
        name = str(theirs)
        for prefix in ("validation_", "validation/", "val_", "val/", "eval_", "test_"):
            name = name.removeprefix(prefix)
        if name == "error":
            name, smaller_is_better = "accuracy", not smaller_is_better
            self.remarks.append(
                f"searcher.metric: the lowest {theirs} is the highest val/accuracy."
            )
        elif (name := "accuracy" if name == "acc" else name) not in ("loss", "accuracy"):
            self.remarks.append(f"searcher.metric: your task must report a metric named {name}.")
        self._set("best.metric", f"val/{name}".replace("${", r"\${"))
        self._set("best.mode", "min" if smaller_is_better else "max")

    def _sweep(self) -> None:
        searcher = self.source.take("searcher.name")
        if searcher not in (None, "single") and not self._ranges:
            self.remarks.append(
                f"searcher.name: the {searcher} search is dropped, and this is one run. Only "
                "ranges of the learning rate and the batch size are carried over."
            )
        if not self._ranges:
            return
        if not isinstance(searcher, str | None):
            raise UserError(f"{self.source.path}: searcher.name must be text.")
        listed = {key: ",".join(map(str, each.grid)) for key, each in self._ranges.items()}
        if searcher == "grid" or not any(each.interval for each in self._ranges.values()):
            self.config["hydra"] = {"sweeper": {"params": listed}}
            self.remarks.append("The ranges are a grid: add --multirun to run it.")
            if searcher not in (None, "grid"):
                self.remarks.append(f"searcher.name: the grid takes the place of {searcher}.")
            return
        space = {}
        for key, each in self._ranges.items():
            text = f"interval{each.interval}" if each.interval else f"choice({listed[key]})"
            space[key] = f"tag(log, {text})" if each.is_log else text
        trials = self.source.count("searcher.max_trials", 1) or 20
        self.config["search"] = {
            "trials": trials,
            "seed": self.config.get("seed", 0),
            "space": space,
        }
        self.remarks.append(
            "The ranges are an Optuna search: add --multirun to run it. No trial is stopped early."
        )
