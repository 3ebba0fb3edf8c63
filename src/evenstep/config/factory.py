"""Makes the object that each config group names. `experiment.py` puts them together."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from evenstep.augment import Augment
from evenstep.augment.pretrained import preprocessing_of
from evenstep.checkpoints.start_model import as_start_model, has_start_model
from evenstep.clock import Plan
from evenstep.clock.lr import Curve
from evenstep.config.instantiate import Offers, config_errors, instantiate, target_of
from evenstep.config.job import FACT, Job, with_pretrained
from evenstep.config.lr_curve import make_curve
from evenstep.config.settings import read_settings
from evenstep.config.trained_on import read_trained_on
from evenstep.config.trees import Config, KeyPath, dotted, map_texts
from evenstep.distributed.ddp import DDP
from evenstep.distributed.exact import Exact
from evenstep.distributed.ranks import Ranks
from evenstep.distributed.strategy import Strategy
from evenstep.errors import UserError
from evenstep.interfaces import check_interface, with_defaults
from evenstep.loaders import Feed, Loader
from evenstep.loaders.base import Loaded
from evenstep.modules.blocks import find_blocks
from evenstep.modules.first_weights import FirstWeights, build_on_meta
from evenstep.refusals import refuse
from evenstep.rng import Keys, seed_globals
from evenstep.samplers.slicing import Slicing
from evenstep.samplers.stream import ENDLESS, one_pass
from evenstep.sources.buckets import Buckets
from evenstep.sources.facts import find_fact
from evenstep.sources.kinds import checked, is_iterable, length_of
from evenstep.sources.labels import classes_of, targets_of
from evenstep.sources.lanes import Lanes
from evenstep.sources.parts import lengths_of, parts_of, tokens_per_record
from evenstep.sources.splits import Splits, choose_splits
from evenstep.sources.tabular.encoding import describe
from evenstep.sources.tabular.rows import encoding_for, table_in
from evenstep.training import Task
from evenstep.training.backends import torch_switches
from evenstep.training.gpu import kernel_options, with_channels_last
from evenstep.training.optimizer_specs import OptimizerSpec, read_specs
from evenstep.training.pipeline import (
    Pipeline,
    build_pipeline,
    check_sampler_for_iterable,
    first_records,
)
from evenstep.training.step import TrainStep
from evenstep.training.step_config import HALF_TYPES
from evenstep.training.task import checked_task, scores_by_batch_loss
from evenstep.training.validation import Validation


class Factory:
    """Each call makes a new object. Only the splits are kept, since `${data:...}` asks them."""

    def __init__(
        self, job: Job, ranks: Ranks, world_size: int | None = None, trained_on: Keys | None = None
    ) -> None:
        """With `world_size`, one process works out what that many ranks would do.

        `trained_on` marks the records that the weights have seen. None looks in the job's folder.
        """
        self.trained_on = trained_on
        self.job, self.ranks, self.settings = job, ranks, read_settings(job)
        self.world_size = world_size or ranks.world_size
        self.facts = dict(job.facts)
        self.loaders: list[Loader] = []  # all that were made
        self._spare_model: nn.Module | None = None  # built only to be asked, and not yet used

    @property
    def local_ranks(self) -> int:
        return self.ranks.local_size if self.ranks.world_size > 1 else self.world_size

    @property
    def shards(self) -> int:
        if self.settings.exact and self.settings.parallel.kind == "fsdp":
            return self.world_size
        return self.settings.parallel.shards(self.world_size, self.local_ranks)

    @property
    def is_sharded(self) -> bool:
        """Not in a command that only works out what several ranks would do."""
        return self.shards > 1 and self.ranks.world_size > 1

    @property
    def val_batch_size(self) -> int:
        """On one rank."""
        if self.settings.dataset.token_budget is not None:  # validation has items, not buckets
            return self.settings.val_batch_size or self.facts.get("items_in_budget", 1)
        share = -(-self.settings.batch_size // self.world_size)
        return self.settings.val_batch_size or self.settings.micro_batch_size or share

    def close(self) -> None:
        for loader in self.loaders:
            loader.close()

    def torch_switches(self) -> AbstractContextManager[None]:
        settings = self.settings
        one_thread = settings.exact and self.ranks.device.type == "cpu"
        deterministic = settings.deterministic or settings.exact
        return torch_switches(
            deterministic,
            one_thread,
            settings.tf32,
            settings.cudnn_benchmark,
            always_compiled=settings.exact and settings.compile,
        )

    def dataset(self, split: str) -> Any:
        """`train`, `val`, `test` or `extra_val.NAME`."""
        config, name = self.settings.dataset, split.partition(".")[2]
        # One seed for all splits, so that a random split made inside each of them agrees.
        seed_globals(config.split_seed, "dataset", 0)
        node = config.extra_val[name] if name else getattr(config, split)
        return instantiate(node, f"dataset.{split}")

    @cached_property
    def splits(self) -> Splits:
        config = self.settings.dataset
        extra = list(filter(config.extra_val.get, config.extra_val))
        if self.trained_on is None:
            self.trained_on = read_trained_on(self.job, is_saved=bool(self.job.folder))
        splits = choose_splits(self.dataset, config, extra, self.trained_on)
        if encoding := encoding_for(splits.train, self.facts.get("table")):
            self.facts["table"] = encoding
            splits.notes += describe(encoding)
            for dataset in (splits.train, *splits.validated.values()):
                self.encoded(dataset)
        if config.token_budget is not None:
            splits.train = Buckets(splits.train, config.token_budget)
            splits.notes += splits.train.plan_notes
            self.facts["items_in_budget"] = config.token_budget // splits.train.longest
        if tokens := tokens_per_record(splits.train):  # kept, so that `eval` needs no training set
            self.facts["tokens_per_record"] = tokens
        return splits

    def test_set(self) -> Any:
        """None if there is none. It is refused if it has chosen the checkpoint."""
        config = self.settings.dataset
        if (test := self.dataset("test")) is None:
            return None
        if config.test in (config.val, *config.extra_val.values()):
            refuse(
                "splits",
                "dataset.test is validated on too, so its score would come from the records that "
                "chose the checkpoint.\nTrain with dataset.val=null, which holds out a part of "
                "dataset.train.",
            )
        return self.encoded(checked("test", test))

    def encoded(self, dataset: Any) -> Any:
        """A table gets the scaling and the categories of the training rows."""
        if (table := table_in(dataset)) is not None:
            if "table" in self.facts or table_in(self.splits.train) is not None:
                table.use(self.facts["table"])
        return dataset

    def plan(self, dataset_size: int | None, length: str | None = None) -> Plan:
        """With a `length`, the plan that the run would have if it were that long."""
        settings, tokens = self.settings, self.facts.get("tokens_per_record")
        schedule = replace(settings.schedule, length=length or settings.schedule.length)
        return schedule.resolve(settings.batch_size, dataset_size, tokens, settings.batch_ramp)

    def lr_curve(self, plan: Plan) -> Curve:
        return make_curve(self._node("lr"), plan, self.settings.optimizer["lr"])

    def augment(self, plan: Plan) -> Augment:
        augment = self._instantiate("augment", plan=lambda: plan)
        if not isinstance(augment, Augment):
            raise UserError(
                f"augment made a {type(augment).__name__}, which is not an Augment of evenstep.\n"
                "List torchvision's transforms under augment.train, with augment=transforms."
            )
        for base in type(augment).__mro__:
            if base.__module__.startswith("evenstep."):
                check_interface(augment, base, "augmentation")
        return augment

    def pipeline(
        self, dataset: Any, plan: Plan, augment: Augment, watched: Plan | None = None
    ) -> Pipeline:
        settings = self.settings
        if is_iterable(dataset):
            check_sampler_for_iterable(target_of(settings.sampler, "sampler"))

        def make_sampler() -> Any:
            return self._instantiate(
                "sampler",
                dataset=lambda: dataset,
                data_source=lambda: dataset,
                dataset_size=lambda: length_of(dataset) or 1,
                targets=lambda: targets_of(dataset),
                classes=lambda: classes_of(dataset),
                parts=lambda: parts_of(dataset),
                lengths=lambda: lengths_of(dataset),
                plan=lambda: watched or plan,
                seed=lambda: settings.seed,
                batch_size=lambda: settings.batch_size,
                records_per_epoch=lambda: plan.ruler.records_per_epoch,
            )

        feed = self.feed(dataset, augment, True, settings.batch_size)
        slicing = Slicing(
            self.world_size, settings.micro_batch_size, in_turn=settings.exact and self.shards > 1
        )
        return build_pipeline(feed, plan, make_sampler, self.loader, slicing, self.ranks.rank)

    def loader(self, feed: Feed) -> Loader:
        made = self._instantiate("loader", feed=lambda: feed, local_ranks=lambda: self.local_ranks)
        self.loaders.append(with_defaults(made, Loader, "loader"))
        return self.loaders[-1]

    def model(self, leave_on_meta: bool = False) -> nn.Module:
        """`leave_on_meta` has an effect only under `parallel.meta_init`."""
        if self._spare_model is not None:
            model, self._spare_model = self._spare_model, None
            return model
        config, build = self.settings.parallel, partial(self._instantiate_seeded, "model")
        self._node("model")  # the facts are found in real data
        model = build_on_meta(build) if config.meta_init else build()
        if not isinstance(model, nn.Module):
            raise UserError(f"model made a {type(model).__name__}, which is not a torch.nn.Module.")
        if config.meta_init and not leave_on_meta:
            FirstWeights(model, find_blocks({"": model}, config), self.settings.seed).fill_all()
        return with_channels_last(model) if self.settings.channels_last else model

    def task(self) -> Task:
        offered: list[nn.Module] = []

        def start_model() -> nn.Module:
            offered.append(as_start_model(self.model()))
            return offered[0]

        task = self._instantiate_seeded("task", start_model=start_model)
        if offered and not has_start_model(task):
            raise UserError(
                f"{type(task).__name__} takes a start_model, which could not be placed or saved.\n"
                "Make the task a subclass of nn.Module, and keep it as self.start_model."
            )
        return checked_task(task)

    def callbacks(self, plan: Plan) -> dict[str, Any]:
        nodes = self._node("callbacks")
        seed_globals(self.settings.seed, "callbacks", 0, self.ranks.device)
        made = instantiate(nodes, "callbacks", {"plan": lambda: plan})
        return {name: each for name, each in made.items() if each is not None}

    def train_step(self, plan: Plan) -> TrainStep | None:
        if (node := self._node("train_step")) is None:
            return None
        seed_globals(self.settings.seed, "train_step", 0, self.ranks.device)
        made = _callable_of(node, "train_step", {"plan": lambda: plan})
        if not callable(made):
            raise UserError(f"the train_step {type(made).__name__} needs a method __call__(step).")
        return made

    def strategy(self) -> Strategy:
        settings, ranks = self.settings, self.ranks
        if self.is_sharded:
            from evenstep.distributed.exact_fsdp import FSDP, ExactFSDP  # they take a second

            return (ExactFSDP if settings.exact else FSDP)(
                ranks,
                shards=self.shards,
                half=HALF_TYPES.get(settings.precision) if settings.parallel.half_weights else None,
                seed=settings.seed,
                has_ema=settings.ema_decay is not None,
                sync_batchnorm=settings.syncs_batchnorm,
            )
        if settings.exact:
            return Exact(ranks, is_exact_fsdp=settings.parallel.kind == "fsdp")
        if ranks.world_size > 1:
            return DDP(ranks, settings.syncs_batchnorm, settings.find_unused_parameters)
        return Strategy(ranks)

    def spare_batch(self, pipeline: Pipeline, count: int | None = None) -> Loaded:
        """For a trial, or a rank that must take a pass and has had no records yet."""
        with closing(self.loader(pipeline.feed)) as loader:
            return next(iter(loader.batches([first_records(pipeline, count)])))

    def optimizer_specs(self) -> dict[str, OptimizerSpec]:
        return read_specs(self._node("optimizer"), self._node("optimizers"))

    def optimizer(
        self, spec: OptimizerSpec, groups: list[dict[str, Any]], is_sparse: bool = False
    ) -> torch.optim.Optimizer:
        parameters = [each for group in groups for each in group["params"]]
        kernels = kernel_options(target_of(spec.node, spec.key), spec.node, parameters, is_sparse)
        if kernels and self.settings.exact and self.settings.parallel.kind == "fsdp":
            kernels = {"foreach": False}  # the others round a number by its place in the tensor
        make = instantiate({**spec.node, **kernels, "_partial_": True}, spec.key)
        with config_errors(spec.key):
            try:
                optimizer = make(groups or [{"params": []}])  # a hook may unfreeze its parameters
            except ValueError as error:
                if "2D" not in str(error):
                    raise
                raise UserError(
                    f"{spec.key}: {error}\nList it under `optimizers`, with params and ndim: 2. "
                    "The main optimizer then takes the other parameters."
                ) from error
        return optimizer

    def first_batch(self, dataset: Any, augment: Augment, size: int) -> Any:
        """The first records, as validation would get them."""
        size = min(size, length_of(dataset) or size)
        feed = replace(self.feed(dataset, augment, False, size), lanes=None)
        with closing(self.loader(feed)) as loader:
            return next(iter(loader.batches(one_pass(size, size, 0, 1))))[1]

    def validation(
        self, dataset: Any, split: str, augment: Augment, task: Task, batch_size: int | None = None
    ) -> Validation:
        settings, ranks = self.settings, self.ranks
        size = ENDLESS if is_iterable(dataset) else len(dataset)
        batch_size = batch_size or self.val_batch_size
        together = settings.batch_size if scores_by_batch_loss(task) else batch_size
        if settings.dataset.lanes is not None:  # which cut their records themselves
            batch_size = together
        loader = self.loader(self.feed(dataset, augment, False, batch_size))

        def batches() -> Iterator[Loaded]:
            return loader.batches(
                one_pass(size, together, ranks.rank, ranks.world_size, batch_size)
            )

        return Validation(batches, task, settings, ranks, split)

    def with_facts(self, tree: Config) -> Config:
        """Replaces each `${data:name}` with what the training set says."""

        def fill(text: str, path: KeyPath) -> Any:
            for name in FACT.findall(text):
                if name not in self.facts:
                    self.facts[name] = find_fact(name, self.splits, dotted(path))
            if whole := FACT.fullmatch(text):
                return self.facts[whole[1]]
            return FACT.sub(lambda found: str(self.facts[found[1]]), text)

        return with_pretrained(map_texts(tree, fill), self._pretrained_cfg)

    def _pretrained_cfg(self) -> dict[str, Any]:
        if "pretrained_cfg" not in self.facts:
            if "${pretrained:" in str(self.settings.model):
                raise UserError(
                    "a key of the model repeats one that is asked of the model, such as "
                    "augment.size.\nGive that one a value of its own."
                )
            model = self.model()
            channels = partial(find_fact, "channels", self.splits, "dataset.mean")
            self.facts["pretrained_cfg"] = preprocessing_of(model, channels)
            self._spare_model = model
        return self.facts["pretrained_cfg"]

    def feed(self, dataset: Any, augment: Augment, training: bool, size: int) -> Feed:
        settings, collate = self.settings, None
        if (node := settings.dataset.collate) is not None:
            collate = _callable_of(node, "dataset.collate")
        device = self.ranks.device
        lanes = None
        if (count := settings.dataset.lanes) is not None:
            lanes = Lanes(count, size, self.ranks.rank, self.ranks.world_size)
        return Feed(dataset, settings.seed, augment, collate, training, device, None, size, lanes)

    def _node(self, group: str) -> Config:
        return self.with_facts({group: getattr(self.settings, group)})[group]

    def _instantiate(self, group: str, **offers: Callable[[], Any]) -> Any:
        return instantiate(self._node(group), group, offers)

    def _instantiate_seeded(self, group: str, **offers: Callable[[], Any]) -> Any:
        node = self._node(group)  # before seeding, since finding a fact may draw
        seed_globals(self.settings.seed, group, 0, self.ranks.device)
        return instantiate(node, group, offers)


def _callable_of(node: Config, key: str, offers: Offers | None = None) -> Any:
    """A function is the callable itself. A class makes one."""
    is_function = not isinstance(target_of(node, key), type)
    return instantiate({"_partial_": is_function, **node}, key, offers)
