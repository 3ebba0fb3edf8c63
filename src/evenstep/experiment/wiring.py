"""The whole wiring of a run, in order. Start reading here."""

from dataclasses import dataclass
from pathlib import Path

from torch import nn

from evenstep.clock import Plan
from evenstep.clock.lr import Curve
from evenstep.config.settings import Settings
from evenstep.config.trees import Config
from evenstep.experiment.factory import Factory
from evenstep.sources.splits import Splits, length_of
from evenstep.tracking.console import Console
from evenstep.tracking.tracker import Tracker
from evenstep.training import Task
from evenstep.training.batches import Batches
from evenstep.training.best import Best
from evenstep.training.checkpoints import Checkpoints
from evenstep.training.learner import Learner
from evenstep.training.pipeline import Pipeline
from evenstep.training.run import Run
from evenstep.training.stopping import Stop
from evenstep.training.validation import Validation


def build_experiment(factory: Factory) -> "Experiment":
    """Everything that the config describes. It runs no collective, so `plan` can call it alone."""
    splits = factory.splits
    plan = factory.plan(length_of(splits.train))
    lr_curve = factory.lr_curve(plan)
    augment = factory.augment(plan)
    pipeline = factory.pipeline(splits.train, plan, augment)
    model = factory.model()
    task = factory.task()
    validation = None
    if splits.val is not None:
        validation = factory.validation(splits.val, "val", augment, task)
    best = Best(factory.settings.best, task, plan)
    config = factory.with_facts(factory.job.config)
    return Experiment(
        factory, config, splits, plan, lr_curve, pipeline, model, task, validation, best
    )


def build_run(experiment: "Experiment", console: Console) -> Run:
    """Adds what training needs. Every rank must call it together, since it sets up DDP."""
    factory, settings, plan = experiment.factory, experiment.settings, experiment.plan
    ranks, model, task = factory.ranks, experiment.model, experiment.task
    return Run(
        ranks,
        plan,
        experiment.lr_curve,
        Learner(model, task, factory.optimizer, settings.optimizer["lr"], settings, ranks),
        Batches(experiment.pipeline.stream, experiment.pipeline.loader, ranks.device),
        experiment.validation,
        experiment.best,
        Checkpoints(Path(factory.job.folder), settings.checkpoint.keep),
        Tracker(plan, console),
        Stop(ranks, factory.job.deadline, plan.checkpoint_seconds),
        experiment.pipeline.fingerprint,
    )


@dataclass(frozen=True)
class Experiment:
    factory: Factory
    config: Config  # fully resolved, as `config.yaml` holds it
    splits: Splits
    plan: Plan
    lr_curve: Curve
    pipeline: Pipeline
    model: nn.Module
    task: Task
    validation: Validation | None
    best: Best

    @property
    def settings(self) -> Settings:
        return self.factory.settings

    def lr_at(self, step: int) -> float:
        return self.settings.optimizer["lr"] * self.lr_curve(step)
