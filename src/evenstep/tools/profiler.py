"""`evenstep profile`: whether the loader or the model limits the speed, and what to change."""

import bisect
import itertools
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from evenstep import loaders
from evenstep.clock import Plan
from evenstep.config.experiment import Experiment, build_experiment, build_trainer
from evenstep.config.factory import Factory
from evenstep.errors import UserError
from evenstep.loaders import Loader
from evenstep.loaders.feed import usable_cores
from evenstep.reports.tables import aligned
from evenstep.samplers.slicing import Slicing
from evenstep.samplers.stream import MicroBatch
from evenstep.training.batches import Batches
from evenstep.training.hooks import Hooks
from evenstep.training.step import StepBatch

_WORTH_A_CHANGE = 1.1  # below this, a gain is hard to tell from noise
_ROUNDS = 3
_WARM_UP_SHARE = 0.25
_KINDS: dict[str, Callable[..., Loader]] = {
    "memory": loaders.Memory,
    "threads": loaders.Threads,
    "dali": loaders.Dali,
    "workers": loaders.in_workers,
}


class Profiler:
    """Measures the first rank's share of the steps. Every rate is in records a second."""

    def __init__(self, factory: Factory) -> None:
        warnings.filterwarnings("ignore", "This DataLoader will create")  # too many is a trial too
        experiment = build_experiment(factory)
        self.factory, self.pipeline, self.device = (
            factory,
            experiment.pipeline,
            factory.ranks.device,
        )
        no_hooks = Hooks(None, None, {}, 0, experiment.strategy)
        self.trainer = build_trainer(replace(experiment, lr_curve=lambda _: 0.0, hooks=no_hooks))
        self.fitting = self._largest_that_fits(experiment)
        slicing = self.pipeline.stream.slicing
        if self.fitting is not None and self.fitting < _largest(slicing, experiment.plan):
            slicing = replace(slicing, micro_batch_size=self.fitting)
        endless = replace(experiment.plan, total_steps=2**40)
        self.stream = replace(
            self.pipeline.stream, plan=endless, slicing=replace(slicing, in_turn=False)
        )
        batch_size = self.stream.plan.ruler.batch_sizes[0]
        self.sizes = self.stream.slicing.sizes(batch_size)[0]

    def _largest_that_fits(self, experiment: Experiment) -> int | None:
        """The largest micro_batch_size, up to a rank's share. None on a CPU where all is well."""
        slicing, plan = self.pipeline.stream.slicing, experiment.plan
        if self.device.type == "cpu" and self._fits(_largest(slicing, plan), 1):
            return None
        group = slicing.group_size
        sizes = range(group, _largest(replace(slicing, micro_batch_size=None), plan) + 1, group)
        if not (count := bisect.bisect(sizes, False, key=lambda size: not self._fits(size))):
            raise UserError(
                f"even micro_batch_size={group} runs out of memory. Try precision=bf16."
            )
        return sizes[count - 1]

    def _fits(self, size: int, times: int = 2) -> bool:
        """So many steps of so many micro-batches, for the gradients and the optimizer's state."""
        records = self.pipeline.stream.sampler.records_at(np.arange(size))
        feed = replace(self.pipeline.feed, largest_batch=size)
        try:
            with closing(self.factory.loader(feed)) as loader:
                places = (range(n * size, (n + 1) * size) for n in range(times))
                ready = list(loader.batches([MicroBatch(place, records, 0) for place in places]))
            for _ in range(times):
                self.trainer.update(StepBatch(1, ready, [times], times * size, next_log=0))
        except torch.OutOfMemoryError:
            return False
        finally:
            self.trainer.forward.zero_grad()
        return True

    def findings(self, seconds: float) -> dict[str, Any]:
        ends = time.monotonic() + seconds

        def current() -> Loader:
            return self.factory.loader(self.pipeline.feed)

        with closing(self._batches(current())) as batches:
            ready = list(itertools.islice(batches, len(self.sizes)))
        self._train(iter(ready))  # the first step sets the optimizer up, and compiles
        models: list[float] = []
        combined = []
        while len(models) < _ROUNDS and (not models or time.monotonic() < ends - seconds / 2):
            # In turns, so that a machine that speeds up or slows down favours neither.
            models.append(self._rate(lambda: self._train(iter(ready)), seconds / 16))
            combined.append(self._with(current(), self._train, seconds / 12))
        model, both = statistics.median(models), statistics.median(combined)
        alone = self._with(current(), self._load, seconds / 12)

        # The loader cannot delay a step by more than it takes alone. That caps a noisy estimate.
        most = max(1.0, min(model / both, 1 + model / alone))
        work = self._train if most >= _WORTH_A_CHANGE else self._load
        candidates = self._candidates()
        each = max(ends - time.monotonic(), seconds / 4) / len(candidates)
        tried = {name: self._with(loader, work, each) for name, loader in candidates.items()}
        best = max(tried, key=tried.__getitem__)
        return {
            "largest_micro_batch_size": self.fitting,
            "measured_micro_batch_size": max(self.sizes),
            "verdict": "input-bound" if most >= _WORTH_A_CHANGE else "compute-bound",
            "loader": self.pipeline.loader.description,
            "world_size": self.factory.world_size,
            "loader_alone": alone,
            "model_alone": model,
            "together": both,
            "most_gain": most,
            "tried": tried,
            "best": best,
            "predicted_gain": min(tried[best] / both if work == self._train else 1.0, most),
        }

    def _candidates(self) -> dict[str, Loader]:
        cores = max(1, usable_cores() // self.factory.world_size)
        counts: dict[str, set[Any]] = {
            "memory": {None},
            "workers": {0, max(1, cores // 2), cores, min(4 * cores, max(cores, 8))},
        }
        found = {}
        for kind, make in _KINDS.items():
            for workers in sorted(counts.get(kind, {max(1, cores // 2), cores})):
                name = f"loader={kind}" + ("" if workers is None else f" loader.workers={workers}")
                try:
                    found[name] = make(self.pipeline.feed, workers=workers)
                except UserError:  # it does not fit this data, or is not installed
                    break
        return found

    def _batches(self, loader: Loader) -> Batches:
        batches = Batches(self.stream, loader, self.device)
        batches.start(0)
        return batches

    def _with(self, loader: Loader, work: Callable[[Iterator[Any]], None], seconds: float) -> float:
        with closing(self._batches(loader)) as batches:
            self._load(batches)  # which starts the workers
            return self._rate(lambda: work(batches), seconds)

    def _load(self, batches: Iterator[Any]) -> None:
        for _ in self.sizes:
            next(batches)

    def _train(self, batches: Iterator[Any]) -> None:
        self.trainer.update(StepBatch(1, batches, [len(self.sizes)], sum(self.sizes), next_log=0))

    def _rate(self, step: Callable[[], None], seconds: float) -> float:
        for share in (_WARM_UP_SHARE, 1 - _WARM_UP_SHARE):
            start, steps = time.perf_counter(), 0
            while steps == 0 or time.perf_counter() - start < seconds * share:
                step()
                steps += 1
            if self.device.type == "cuda":
                torch.cuda.synchronize()
            if (took := time.perf_counter() - start) > 4 * seconds:
                break  # a step this slow needs no warm-up, and a second one would take too long
        return steps * sum(self.sizes) / took


def _largest(slicing: Slicing, plan: Plan) -> int:
    return slicing.sizes(plan.ruler.batch_sizes[0])[0][0]


def findings_text(found: dict[str, Any]) -> str:
    is_input_bound = found["verdict"] == "input-bound"
    rates = [
        [f"loader alone: {found['loader']}", found["loader_alone"]],
        ["model alone, on a batch that is ready", found["model_alone"]],
        ["both together", found["together"]],
    ]
    tried = sorted(found["tried"].items(), key=lambda each: -each[1])
    heading = "each loader, with the model" if is_input_bound else "each loader alone"
    lines = [aligned(["", "records/s"], rates), "", aligned([heading, "records/s"], tried), ""]
    if fitting := found["largest_micro_batch_size"]:
        lines.append(
            f"Up to a rank's share, the largest that fits is micro_batch_size={fitting}. The rates "
            f"are for {found['measured_micro_batch_size']}. DDP needs one more gradient's room."
        )
    if found["world_size"] > 1:
        lines.append(f"These are the rates of one rank of {found['world_size']}, run alone.")
    most = f"{found['most_gain']:.2f}x"
    if not is_input_bound:
        lines.append(f"compute-bound: no loader will help. The most that any could gain is {most}.")
        lines.append("Look at the model instead: precision=bf16, compile=true, or more GPUs.")
        return "\n".join(lines)
    lines.append(f"input-bound: the most that any loader could gain is {most}.")
    if found["predicted_gain"] >= _WORTH_A_CHANGE:
        lines.append(f"For {found['predicted_gain']:.2f}x, add: {found['best']}")
    else:
        lines.append("No other setting is clearly faster. It takes more cores, or lighter records.")
    if any(name.startswith("loader=threads") for name in found["tried"]):
        lines.append("loader=threads loader.cache=256 decodes each photo only once (not timed).")
    return "\n".join(lines)
