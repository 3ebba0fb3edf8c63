"""The whole wiring of a run, in order. Start reading here."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from evenstep.clock import Plan
from evenstep.clock.lr import Curve
from evenstep.config.settings import Settings
from evenstep.config.trees import Config
from evenstep.distributed.blocks import Blocks
from evenstep.experiment.factory import Factory
from evenstep.experiment.sharding import blocks_of, shard
from evenstep.experiment.trained import score_test_split
from evenstep.experiment.trial import initialize_lazy_modules
from evenstep.interfaces import original
from evenstep.sources.kinds import length_of
from evenstep.sources.labels import classes_of
from evenstep.sources.splits import Splits
from evenstep.tracking.console import Console
from evenstep.tracking.tracker import Tracker
from evenstep.training import Task
from evenstep.training.batches import Batches
from evenstep.training.best import Best
from evenstep.training.context import Context, Data
from evenstep.training.gpu import with_sync_batchnorm
from evenstep.training.hooks import Hooks
from evenstep.training.learner import Learner
from evenstep.training.modes import Modes
from evenstep.training.modules import roots_of, sparse_embeddings
from evenstep.training.optimization import Optimization
from evenstep.training.param_groups import Grouping
from evenstep.training.pipeline import Pipeline
from evenstep.training.recompute import recompute
from evenstep.training.run import Run
from evenstep.training.saving import Saver
from evenstep.training.stopping import Stop
from evenstep.training.task import can_evaluate, module_of
from evenstep.training.validation import Validation
from evenstep.training.watchdog import Watchdog


def build_experiment(factory: Factory, only_to_plan: bool = False) -> "Experiment":
    """Everything that the config describes. It runs no collective, so `plan` can call it alone."""
    settings, splits = factory.settings, factory.splits
    plan = factory.plan(length_of(splits.train))
    lr_curve = factory.lr_curve(plan)
    augment = factory.augment(plan)
    pipeline = factory.pipeline(splits.train, plan, augment)
    parts = _build_modules(factory, pipeline, leave_on_meta=only_to_plan or _is_sharded(factory))
    task = parts["task"]
    validated = splits.validated if can_evaluate(task) else {}
    return Experiment(
        factory,
        factory.with_facts(factory.job.config),
        splits,
        plan,
        lr_curve,
        pipeline,
        validations=[
            factory.validation(each, name, augment, task) for name, each in validated.items()
        ],
        best=Best(settings.best, task, plan),
        hooks=Hooks(original(task), factory.callbacks(plan), settings.seed, factory.ranks.device),
        **parts,
    )


def _build_modules(factory: Factory, pipeline: Pipeline, leave_on_meta: bool) -> dict[str, Any]:
    """The model, the task, and the other fields of an `Experiment` that refer to them."""
    settings = factory.settings
    model, task = factory.model(leave_on_meta), factory.task()
    initialize_lazy_modules(model, task, factory, pipeline)
    if settings.sync_batchnorm and factory.world_size > 1:
        model = with_sync_batchnorm(model)
        if (module := module_of(task)) is not None:
            with_sync_batchnorm(module)
    roots = roots_of(model, module_of(task))
    return {
        "model": model,
        "task": task,
        "grouping": Grouping(settings.param_groups, roots, factory.optimizer_specs()),
        "modes": Modes(roots, settings.keep_in_eval),
        "blocks": blocks_of(roots, factory),
    }


def build_run(experiment: "Experiment", console: Console, watchdog: Watchdog) -> Run:
    """Adds what training needs. Every rank must call it together, to set up DDP or FSDP."""
    factory, settings, plan = experiment.factory, experiment.settings, experiment.plan
    ranks, splits, pipeline = factory.ranks, experiment.splits, experiment.pipeline
    learner, tracker = build_learner(experiment), Tracker(plan, console)
    folder, augment = Path(factory.job.folder), pipeline.feed.augment
    shown = next(iter(splits.validated.values()), splits.train)
    data = Data(classes_of(splits.train), augment, lambda: factory.first_batch(shown, augment, 16))
    if learner.sharding is not None:
        experiment.hooks.around = learner.independently
    test = partial(score_test_split, factory, partial(_another_learner, experiment))
    return Run(
        ranks,
        plan,
        learner,
        Batches(pipeline.stream, pipeline.loader, ranks.device),
        [replace(each, around=learner.independently) for each in experiment.validations],
        experiment.best,
        Saver(folder, settings.checkpoint, learner, tracker),
        tracker,
        Stop(ranks, factory.job.deadline, plan.checkpoint_seconds),
        watchdog,
        experiment.hooks,
        Context(plan, learner, tracker, folder, data),
        pipeline.fingerprint,
        test if settings.test_at_end else None,
    )


def build_learner(experiment: "Experiment") -> Learner:
    factory, grouping, modes = experiment.factory, experiment.grouping, experiment.modes
    for block in experiment.blocks.values():
        if factory.settings.parallel.activation_checkpointing:
            recompute(block, factory.ranks.device)
    sharded = None
    if _is_sharded(factory):
        sharded = shard(modes.roots, experiment.blocks, factory, experiment.pipeline)
        grouping.follow(modes.roots)
    else:
        for root in modes.roots.values():
            root.to(factory.ranks.device)
    modes.train()
    optimizations, is_sparse = {}, any(map(sparse_embeddings, modes.roots.values()))
    for name, spec in grouping.specs.items():
        groups = grouping.for_optimizer(spec.lr, name)
        optimizer = factory.optimizer(spec, groups, is_sparse)
        optimizations[name] = Optimization(name, optimizer, grouping, spec.lr)
    parts = experiment.task, modes, grouping, optimizations, experiment.lr_curve
    return Learner(*parts, factory.settings, factory.ranks, sharded)


def _another_learner(experiment: "Experiment") -> Learner:
    """With a sharded model of its own, as it is built."""
    parts = _build_modules(experiment.factory, experiment.pipeline, leave_on_meta=True)
    return build_learner(replace(experiment, **parts))


def _is_sharded(factory: Factory) -> bool:
    """Not in a command that only works out what several ranks would do."""
    return factory.shards > 1 and factory.ranks.world_size > 1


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
    blocks: Blocks
    validations: list[Validation]
    best: Best
    hooks: Hooks

    @property
    def settings(self) -> Settings:
        return self.factory.settings

    def lr_at(self, step: int) -> float:
        return self.settings.optimizer["lr"] * float(self.lr_curve(step))
