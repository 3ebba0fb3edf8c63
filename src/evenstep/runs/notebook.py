"""`evenstep.load` and `evenstep.build`: a run's or a config's objects, from Python."""

import sys
from contextlib import closing
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

import torch
from torch import nn

from evenstep.clock import Plan
from evenstep.config.experiment import build_experiment
from evenstep.config.factory import Factory
from evenstep.config.request import read_request
from evenstep.config.saved import SavedRun
from evenstep.distributed.ranks import Ranks
from evenstep.errors import UserError
from evenstep.interfaces import original
from evenstep.loaders import in_workers
from evenstep.rng import preserved_generators
from evenstep.runs.dry_run import dry_run
from evenstep.runs.trained import Trained
from evenstep.samplers.slicing import Slicing
from evenstep.samplers.stream import Stream
from evenstep.sources.labels import classes_of
from evenstep.training.pipeline import Pipeline


def load(
    run: str | PathLike[str],
    checkpoint: str | None = None,
    weights: str | None = None,
    device: str | torch.device = "cpu",
    trust: bool = False,
) -> nn.Module:
    """A run's trained model, in eval mode. It says on stderr which weights it took.

    Args:
        run: The run's folder. Its data is not needed.
        checkpoint: `best`, `last` or a file's name. None is `best` if there is one.
        weights: `model` or `ema`. None takes those that `best.metric` is of.
        device: Where to put the model.
        trust: Lets a run from elsewhere call the code that its config names, as `--trust` does.
    """
    saved = SavedRun.open(str(run))
    trained = Trained.read(saved.folder.path, checkpoint)
    weights = trained.choose_weights(weights, saved.folder.read_summary())
    (job,) = saved.same_run(read_request(["--trust"] if trust else []))
    with job.in_workdir(), preserved_generators(), closing(Factory(job, Ranks())) as factory:
        model = trained.load_one(factory.model(), weights, torch.device(device))
    print(f"Loaded {trained.describe(weights)}.", file=sys.stderr)
    return model


@dataclass(frozen=True)
class Built:
    """What `build` returns. Everything is on the CPU, and the model is untrained."""

    config: dict[str, Any]
    plan: Plan
    train: Any
    val: Any
    test: Any
    classes: list[str] | None
    model: nn.Module
    task: Any
    _pipeline: Pipeline = field(repr=False)

    def batch(self, step: int = 1) -> Any:
        """The whole batch of a step, augmented as in training."""
        if step not in self.plan.steps():
            raise UserError(f"the run has steps 1 to {self.plan.total_steps:,}, and no {step}.")
        stream = Stream(self.plan, self._pipeline.stream.sampler, Slicing(1, None))
        with preserved_generators(), closing(in_workers(self._pipeline.feed, workers=0)) as loader:
            return next(iter(loader.batches([next(stream.micro_batches(step - 1))])))[1]


def build(*overrides: str, trust: bool = False) -> Built:
    """Makes a config's datasets, model and task, and trains nothing.

    Args:
        *overrides: As on the command line, one in each argument. The first may be a run's folder.
        trust: As for `load`.
    """
    built, flags = [], ["launch.device=cpu", "launch.nproc=1", *(["--trust"] if trust else [])]
    with preserved_generators():
        for factory in dry_run([*map(str, overrides), *flags]):
            made, splits = build_experiment(factory), factory.splits
            built.append(
                Built(
                    made.config,
                    made.plan,
                    splits.train,
                    splits.val,
                    factory.dataset("test"),
                    classes_of(splits.train),
                    made.model,
                    original(made.task),
                    made.pipeline,
                )
            )
    if len(built) != 1:
        raise UserError("evenstep.build makes one experiment. Leave --multirun and --cfg out.")
    return built[0]
