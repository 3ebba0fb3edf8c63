"""The whole wiring of a run, in order. Start reading here."""

from dataclasses import dataclass
from pathlib import Path

from torch import nn

from evenstep.clock import Plan
from evenstep.clock.lr import Curve
from evenstep.config.settings import Settings
from evenstep.config.trees import Config
from evenstep.experiment.factory import Factory
from evenstep.experiment.trial import initialize_lazy_modules
from evenstep.sources.splits import Splits, length_of
from evenstep.tracking.console import Console
from evenstep.tracking.tracker import Tracker
from evenstep.training import Task
from evenstep.training.batches import Batches
from evenstep.training.best import Best
from evenstep.training.checkpoints import Checkpoints
from evenstep.training.learner import Learner
from evenstep.training.modes import Modes
from evenstep.training.modules import roots_of
from evenstep.training.param_groups import Grouping
from evenstep.training.pipeline import Pipeline
from evenstep.training.run import Run
from evenstep.training.stopping import Stop
from evenstep.training.task import module_of
from evenstep.training.validation import Validation
from evenstep.training.watchdog import Watchdog


def build_experiment(factory: Factory) -> "Experiment":
    """Everything that the config describes. It runs no collective, so `plan` can call it alone."""
    splits = factory.splits
    plan = factory.plan(length_of(splits.train))
    lr_curve = factory.lr_curve(plan)
    augment = factory.augment(plan)
    pipeline = factory.pipeline(splits.train, plan, augment)
    model = factory.model()
    task = factory.task()
    initialize_lazy_modules(model, task, factory, pipeline)
    roots = roots_of(model, module_of(task))
    grouping = Grouping(factory.settings.param_groups, roots)
    modes = Modes(roots, factory.settings.keep_in_eval)
    validation = None
    if splits.val is not None:
        validation = factory.validation(splits.val, "val", augment, task)
    best = Best(factory.settings.best, task, plan)
    config = factory.with_facts(factory.job.config)
    return Experiment(
        factory,
        config,
        splits,
        plan,
        lr_curve,
        pipeline,
        model,
        task,
        grouping,
        modes,
        validation,
        best,
    )


def build_run(experiment: "Experiment", console: Console, watchdog: Watchdog) -> Run:
    """Adds what training needs. Every rank must call it together, since it sets up DDP."""
    factory, settings, plan = experiment.factory, experiment.settings, experiment.plan
    ranks = factory.ranks
    return Run(
        ranks,
        plan,
        experiment.lr_curve,
        build_learner(experiment),
        Batches(experiment.pipeline.stream, experiment.pipeline.loader, ranks.device),
        experiment.validation,
        experiment.best,
        Checkpoints(Path(factory.job.folder), settings.checkpoint.keep),
        Tracker(plan, console),
        Stop(ranks, factory.job.deadline, plan.checkpoint_seconds),
        watchdog,
        experiment.pipeline.fingerprint,
    )


def build_learner(experiment: "Experiment") -> Learner:
    factory, settings = experiment.factory, experiment.settings
    parts = experiment.model, experiment.task, experiment.grouping, experiment.modes
    return Learner(*parts, factory.optimizer, settings.optimizer["lr"], settings, factory.ranks)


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
    grouping: Grouping
    modes: Modes
    validation: Validation | None
    best: Best

    @property
    def settings(self) -> Settings:
        return self.factory.settings

    def lr_at(self, step: int) -> float:
        return self.settings.optimizer["lr"] * float(self.lr_curve(step))
