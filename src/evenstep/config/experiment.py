"""From a config to a trainer, in order. Start reading here."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from evenstep.checkpoints.files import Checkpoints
from evenstep.checkpoints.saving import Saver
from evenstep.clock import Plan
from evenstep.clock.lr import Curve
from evenstep.clock.watched import WatchedPlan
from evenstep.config.factory import Factory
from evenstep.config.settings import Settings
from evenstep.config.trees import Config
from evenstep.config.trial import initialize_lazy_modules
from evenstep.distributed.strategy import Strategy
from evenstep.errors import UserError
from evenstep.interfaces import original
from evenstep.modules.blocks import Blocks, find_blocks
from evenstep.modules.modes import Modes
from evenstep.modules.roots import Roots, by_checkpoint_key, roots_of, sparse_embeddings
from evenstep.sources.buckets import without_buckets
from evenstep.sources.contents import Contents
from evenstep.sources.kinds import length_of
from evenstep.sources.labels import classes_of
from evenstep.sources.splits import Splits
from evenstep.tracking.console import Console
from evenstep.tracking.mirror import Mirror
from evenstep.tracking.peaks import peak_flops
from evenstep.tracking.throughput import Throughput
from evenstep.tracking.tracker import Tracker
from evenstep.training import Task
from evenstep.training.batches import Batches
from evenstep.training.best import Best
from evenstep.training.branch_points import BranchPoints
from evenstep.training.context import Data
from evenstep.training.hooks import Hooks
from evenstep.training.optimization import Optimization
from evenstep.training.param_groups import Grouping
from evenstep.training.pipeline import Pipeline
from evenstep.training.recompute import recompute
from evenstep.training.step import TrainStep
from evenstep.training.stopping import Stop
from evenstep.training.task import can_evaluate, module_of
from evenstep.training.trainer import Trainer
from evenstep.training.validation import Scores, Validation
from evenstep.training.watchdog import Watchdog


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """Everything that a config describes. It can be checked and planned before it is placed."""

    factory: Factory
    config: Config  # fully resolved, as `config.yaml` holds it
    splits: Splits
    plan: Plan
    watched_plan: WatchedPlan
    lr_curve: Curve
    pipeline: Pipeline
    model: nn.Module
    task: Task
    grouping: Grouping
    modes: Modes
    blocks: Blocks
    strategy: Strategy
    train_step: TrainStep | None
    validations: list[Validation]
    best: Best
    hooks: Hooks

    @property
    def settings(self) -> Settings:
        return self.factory.settings

    def lr_at(self, step: int) -> float:
        return self.settings.optimizer["lr"] * float(self.lr_curve(step))


def build_experiment(factory: Factory, only_to_plan: bool = False) -> Experiment:
    """It runs no collective, so one process can call it alone."""
    settings, splits = factory.settings, factory.splits
    plan = factory.plan(length_of(splits.train))
    lr_curve = factory.lr_curve(plan)
    watched = WatchedPlan.of(plan)
    augment = factory.augment(watched)
    pipeline = factory.pipeline(splits.train, plan, augment, watched)
    model, task = build_modules(factory, pipeline, only_to_plan or factory.is_sharded)
    roots = roots_of(model, module_of(task))
    strategy = factory.strategy()
    train_step = factory.train_step(watched)
    validated = splits.validated if can_evaluate(task) else {}
    return Experiment(
        factory=factory,
        config=factory.with_facts(factory.job.config),
        splits=splits,
        plan=plan,
        watched_plan=watched,
        lr_curve=lr_curve,
        pipeline=pipeline,
        model=model,
        task=task,
        grouping=Grouping(settings.param_groups, roots, factory.optimizer_specs()),
        modes=Modes(roots, settings.keep_in_eval),
        blocks=blocks_of(roots, settings),
        strategy=strategy,
        train_step=train_step,
        validations=[
            factory.validation(dataset, name, augment, task) for name, dataset in validated.items()
        ],
        best=Best(settings.best, task, plan),
        hooks=Hooks(
            original(task), train_step, factory.callbacks(watched), settings.seed, strategy
        ),
    )


def build_modules(
    factory: Factory, pipeline: Pipeline, leave_on_meta: bool
) -> tuple[nn.Module, Task]:
    model, task = factory.model(leave_on_meta), factory.task()
    initialize_lazy_modules(model, task, factory, pipeline)
    return model, task


def blocks_of(roots: Roots, settings: Settings) -> Blocks:
    """Empty for a run that has no use for them."""
    config = settings.parallel
    if config.kind == "ddp" and not (config.activation_checkpointing or config.meta_init):
        return {}
    blocks = find_blocks(roots, config)
    if config.activation_checkpointing and not blocks:
        raise UserError(
            "parallel.activation_checkpointing=true finds no block to recompute.\n"
            "Name their class with parallel.blocks, or lower parallel.min_block_size."
        )
    return blocks


def build_trainer(
    experiment: Experiment,
    *,
    console: Console | None = None,
    watchdog: Watchdog | None = None,
    contents: Contents | None = None,
    flops_per_record: float | None = None,
    last_step: int | None = None,
    has_checkpoint: bool = False,
    mirror: Mirror | None = None,
    on_first_batch: Callable[[Any], None] | None = None,
    test: Callable[[], Scores] | None = None,
    should_prune: Callable[[int, float | None], bool] | None = None,
    check_sums: Callable[[dict[str, float]], None] | None = None,
    branch_points: BranchPoints | None = None,
) -> Trainer:
    """Places the modules, and makes their optimizers. Every rank must call it together.

    `contents` says what the data holds, and `last_step` of which step `last.pt` is.
    """
    factory, settings, plan = experiment.factory, experiment.settings, experiment.plan
    ranks, splits, pipeline = factory.ranks, experiment.splits, experiment.pipeline
    strategy, grouping, roots = experiment.strategy, experiment.grouping, experiment.modes.roots
    if settings.parallel.activation_checkpointing:
        for block in experiment.blocks.values():
            if not hasattr(block, "running_mean"):  # a BatchNorm keeps only its input anyway
                recompute(block, ranks.device)
    strategy.place(roots, experiment.blocks)
    grouping.take_new_parameters(roots)
    experiment.modes.train()

    optimizations = {}
    is_sparse = any(map(sparse_embeddings, roots.values()))
    for name, spec in grouping.specs.items():
        optimizer = factory.optimizer(spec, grouping.for_optimizer(spec.lr, name), is_sparse)
        optimizations[name] = Optimization(name, optimizer, grouping, spec.lr)

    folder, augment = Path(factory.job.folder), pipeline.feed.augment
    throughput = Throughput(plan.ruler, flops_per_record, peak_flops(ranks))
    tracker = Tracker(plan, console or Console(), throughput, has_checkpoint)
    checkpoints = Checkpoints(folder, settings.checkpoint.keep, last_step)
    modules = by_checkpoint_key(roots)
    shown = next(iter(splits.validated.values()), without_buckets(splits.train))
    return Trainer(
        config=settings,
        plan=plan,
        watched_plan=experiment.watched_plan,
        keep=settings.checkpoint.keep_event(plan),
        lr_curve=experiment.lr_curve,
        batches=Batches(pipeline.stream, pipeline.loader, ranks.device, on_first_batch),
        task=experiment.task,
        modes=experiment.modes,
        grouping=grouping,
        optimizations=optimizations,
        strategy=strategy,
        spare_batch=partial(factory.spare_batch, pipeline),
        train_step=experiment.train_step,
        hooks=experiment.hooks,
        validations=[
            replace(each, around=strategy.independently) for each in experiment.validations
        ],
        best=experiment.best,
        saver=Saver(checkpoints, settings.checkpoint, modules, strategy, tracker, mirror),
        tracker=tracker,
        stop=Stop(ranks, factory.job.deadline, plan.checkpoint_seconds),
        watchdog=watchdog or Watchdog(ranks, None, print),
        folder=folder,
        data=Data(
            classes_of(splits.train), augment, lambda: factory.first_batch(shown, augment, 16)
        ),
        fingerprints={"stream": pipeline.fingerprint, "data": contents or {}},
        test=test,
        should_prune=should_prune,
        check_sums=check_sums,
        branch_points=branch_points,
    )
