"""The objects that a job's config describes. Each is built when it is first asked for."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from evenstep.augment import Augment
from evenstep.clock import Plan
from evenstep.clock.lr import Curve
from evenstep.commands.config.building import blaming, build, target_of
from evenstep.commands.config.job import FACT, Job
from evenstep.commands.config.settings import read_settings
from evenstep.commands.config.trees import Config, KeyPath, dotted, map_texts
from evenstep.errors import UserError
from evenstep.keys import seed_globals
from evenstep.loaders.feed import Feed, Loaded, Loader
from evenstep.samplers import Sequential, Shuffle
from evenstep.samplers.replayed import Replayed
from evenstep.samplers.slicing import Slicing
from evenstep.samplers.stream import ENDLESS, Sampler, Stream, one_pass
from evenstep.sources.facts import find_fact
from evenstep.sources.fingerprint import fingerprint
from evenstep.sources.labels import classes_of, targets_of
from evenstep.sources.parts import parts_of
from evenstep.sources.splits import Splits, choose_splits, is_iterable, length_of
from evenstep.training.learner import Learner
from evenstep.training.ranks import Ranks
from evenstep.training.task import Task
from evenstep.training.validation import Validation


class Experiment:
    def __init__(self, job: Job, ranks: Ranks, world_size: int | None = None) -> None:
        """With `world_size`, one process looks at what so many ranks would do."""
        self.job, self.ranks, self.settings = job, ranks, read_settings(job)
        self.world_size = world_size or ranks.world_size
        self.facts = dict(job.facts)
        self._loaders: list[Loader] = []

    def close(self) -> None:
        for loader in self._loaders:
            loader.close()

    def prepare_loaders(self) -> None:
        """Lets them do what takes long, such as filling a cache, before the first step."""
        for loader in self._loaders:
            getattr(loader, "prepare", lambda: None)()

    def explain(self, error: Exception) -> UserError | None:
        """A better message, if a loader knows one."""
        knowing = [loader for loader in self._loaders if hasattr(loader, "explain")]
        return next(filter(None, (loader.explain(error) for loader in knowing)), None)

    @cached_property
    def config(self) -> Config:
        return self._with_facts(self.job.config)

    def load_split(self, split: str) -> Any:
        # One key for all splits, so that a random split made in each of them agrees.
        seed_globals(self.settings.dataset.split_seed, "dataset", 0)
        return build(getattr(self.settings.dataset, split), f"dataset.{split}")

    @cached_property
    def splits(self) -> Splits:
        return choose_splits(self.load_split, self.settings.dataset)

    @cached_property
    def dataset_size(self) -> int | None:
        return length_of(self.splits.train)

    @cached_property
    def plan(self) -> Plan:
        return self.settings.schedule.resolve(self.settings.batch_size, self.dataset_size)

    @cached_property
    def curve(self) -> Curve:
        return self._build("lr", plan=lambda: self.plan)

    @cached_property
    def sampler(self) -> Sampler:
        train, settings = self.splits.train, self.settings
        target = target_of(settings.sampler, "sampler")
        if is_iterable(train):
            if target not in (Shuffle, Sequential):
                raise UserError(
                    f"the sampler {target.__name__} needs random access, but dataset.train is an "
                    "iterable.\nUse sampler=shuffle or sampler=sequential, or a map-style dataset."
                )
            return Sequential(ENDLESS)  # the loader lays the positions over it

        def make() -> Any:
            return self._build(
                "sampler",
                dataset=lambda: train,
                data_source=lambda: train,
                dataset_size=lambda: len(train),
                targets=lambda: targets_of(train),
                classes=lambda: classes_of(train),
                parts=lambda: parts_of(train),
                seed=lambda: settings.seed,
                batch_size=lambda: settings.batch_size,
                records_per_epoch=lambda: self.plan.ruler.records_per_epoch,
            )

        if hasattr(sampler := make(), "records_at"):
            return sampler
        if not hasattr(sampler, "__iter__"):
            raise UserError(f"the sampler {target.__name__} has neither records_at nor __iter__.")
        return Replayed(make, len(train), settings.seed, settings.batch_size)

    @cached_property
    def stream(self) -> Stream:
        group_size = getattr(self.sampler, "group_size", 1)
        slicing = Slicing(self.world_size, self.settings.micro_batch_size, group_size)
        slicing.check(self.plan.ruler, getattr(self.sampler, "pattern_size", 1))
        return Stream(self.plan, self.sampler, slicing, self.ranks.rank)

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        return fingerprint(self.splits.train, self.sampler)

    @cached_property
    def augment(self) -> Augment:
        augment = self._build("augment", plan=lambda: self.plan)
        if not isinstance(augment, Augment):
            raise UserError(
                f"augment made a {type(augment).__name__}, which is no evenstep.augment.Augment.\n"
                "List torchvision's transforms under augment.train, with augment=transforms."
            )
        return augment

    def feed_of(self, dataset: Any, training: bool) -> Feed:
        collate: Any = self.settings.dataset.collate
        if collate is not None:  # a function is the collator; a class makes one
            is_function = not isinstance(target_of(collate, "dataset.collate"), type)
            collate = build({"_partial_": is_function, **collate}, "dataset.collate")
        settings, device = self.settings, self.ranks.device
        sizes = settings.batch_size, settings.val_batch_size or 0, settings.micro_batch_size or 0
        return Feed(
            dataset, settings.seed, self.augment, collate, training, device, None, max(sizes)
        )

    @cached_property
    def feed(self) -> Feed:
        feed = self.feed_of(self.splits.train, training=True)
        if is_iterable(feed.dataset) and target_of(self.settings.sampler, "sampler") is Shuffle:
            shuffle = self._build("sampler", dataset_size=lambda: 1, seed=lambda: 0)
            return replace(feed, shuffle_buffer=shuffle.buffer)
        return feed

    def loader_of(self, feed: Feed) -> Loader:
        local_ranks = self.ranks.local_size if self.ranks.world_size > 1 else self.world_size
        loader = self._build("loader", feed=lambda: feed, local_ranks=lambda: local_ranks)
        self._loaders.append(loader)
        return loader

    @cached_property
    def loader(self) -> Loader:
        return self.loader_of(self.feed)

    @cached_property
    def model(self) -> nn.Module:
        node = self._with_facts({"model": self.settings.model})["model"]
        seed_globals(self.settings.seed, "model", 0, self.ranks.device)
        if not isinstance(model := build(node, "model"), nn.Module):
            raise UserError(f"model made a {type(model).__name__}, which is no torch.nn.Module.")
        return model

    @cached_property
    def task(self) -> Task:
        node = self._with_facts({"task": self.settings.task})["task"]
        seed_globals(self.settings.seed, "task", 0, self.ranks.device)
        if not hasattr(task := build(node, "task"), "loss"):
            raise UserError(f"the task {type(task).__name__} needs a method loss(model, batch).")
        return task

    @cached_property
    def learner(self) -> Learner:
        def make_optimizer(groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
            make = build({**self.settings.optimizer, "_partial_": True}, "optimizer")
            return blaming("optimizer", lambda: make(groups))

        peak_lr = self.settings.optimizer["lr"]
        return Learner(self.model, self.task, make_optimizer, peak_lr, self.settings, self.ranks)

    @cached_property
    def validation(self) -> Validation | None:
        return None if self.splits.val is None else self.validation_on(self.splits.val, "val")

    def validation_on(self, dataset: Any, split: str) -> Validation:
        settings, ranks = self.settings, self.ranks
        loader = self.loader_of(self.feed_of(dataset, training=False))
        size = ENDLESS if is_iterable(dataset) else len(dataset)
        share = -(-settings.batch_size // self.world_size)
        batch_size = settings.val_batch_size or settings.micro_batch_size or share

        def batches() -> Iterator[Loaded]:
            return loader.batches(one_pass(size, batch_size, ranks.rank, ranks.world_size))

        return Validation(batches, self.task, settings, ranks, split)

    def _build(self, group: str, **offers: Any) -> Any:
        return build(self._with_facts({group: getattr(self.settings, group)})[group], group, offers)

    def _with_facts(self, tree: Config) -> Config:
        def fill(text: str, path: KeyPath) -> Any:
            for name in FACT.findall(text):
                if name not in self.facts:
                    self.facts[name] = find_fact(name, self.splits, dotted(path))
            if whole := FACT.fullmatch(text):
                return self.facts[whole[1]]
            return FACT.sub(lambda found: str(self.facts[found[1]]), text)

        return map_texts(tree, fill)
