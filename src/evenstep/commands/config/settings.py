"""The typed form of the config's plain keys, and the checks that need no data."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

import torch

from evenstep.clock import Schedule
from evenstep.clock.durations import DurationText
from evenstep.commands.config.building import build, check, target_of
from evenstep.commands.config.job import Job
from evenstep.commands.config.trees import is_under
from evenstep.commands.config.typecheck import checked_arguments
from evenstep.errors import UserError, require_at_least
from evenstep.samplers.slicing import Slicing
from evenstep.sources.splits import Holdout
from evenstep.training.best import Criterion
from evenstep.training.learner import Options

Node = dict[str, Any]

# What the engine gives to each group's targets, if they have an argument of the name.
OFFERED = {
    "augment": ("plan",),
    "sampler": (
        *("dataset", "data_source", "dataset_size", "targets", "classes", "parts"),
        *("seed", "batch_size", "records_per_epoch"),
    ),
    "loader": ("feed", "local_ranks"),
    "model": (),
    "task": (),
    "lr": ("plan",),
}
_ANY_SIZE = 10**6  # stands for the dataset's length until it is known


@dataclass(frozen=True, kw_only=True)
class Data(Holdout):
    train: Node
    val: Node | None = None
    test: Node | None = None
    collate: Node | None = None
    mean: list[float] | None = None
    std: list[float] | None = None


@dataclass(frozen=True)
class Launch:
    nproc: int | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    max_restarts: int = 0
    time_limit: DurationText | None = None
    slots: int | None = None

    def __post_init__(self) -> None:
        for key, least in {"nproc": 1, "max_restarts": 0, "slots": 1}.items():
            if (value := getattr(self, key)) is not None:
                require_at_least(f"launch.{key}", value, least)

    @property
    def gpus(self) -> int:
        return 0 if self.device == "cpu" else torch.cuda.device_count()

    @property
    def ranks(self) -> int:
        return self.nproc or self.gpus or 1


@dataclass(frozen=True)
class Keeping:
    keep: int = 2

    def __post_init__(self) -> None:
        require_at_least("checkpoint.keep", self.keep, 1)


@dataclass(frozen=True)
class Parent:
    run: str | None = None
    checkpoint: str = "last"
    take: Literal["all", "weights"] = "all"


@dataclass(frozen=True)
class Search:
    space: dict[str, str]
    trials: int = 20
    seed: int = 0

    def __post_init__(self) -> None:
        require_at_least("search.trials", self.trials, 1)


@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    batch_size: int
    micro_batch_size: int | None = None
    val_batch_size: int | None = None
    deterministic: bool = False
    dataset: Data
    schedule: Schedule
    best: Criterion = field(default_factory=Criterion)
    checkpoint: Keeping = field(default_factory=Keeping)
    parent: Parent = field(default_factory=Parent)
    launch: Launch = field(default_factory=Launch)
    search: Search | None = None
    augment: Node
    sampler: Node
    loader: Node
    model: Node
    task: Node
    optimizer: Node
    lr: Node
    logger: dict[str, Node | None] = field(default_factory=dict)


def read_settings(job: Job) -> Settings:
    """A key of the user's own is allowed where another key refers to it."""

    def without_own(node: Node, kind: type, prefix: str) -> Node:
        known = {each.name for each in fields(kind)}

        def is_referred_to(key: str) -> bool:
            return any(is_under(each, (key, prefix + key)) for each in job.references)

        return {key: v for key, v in node.items() if key in known or not is_referred_to(str(key))}

    config = without_own(job.config, Settings, "")
    if isinstance(dataset := config.get("dataset"), dict):
        if "_target_" in dataset or dataset.get("train") is None:
            raise UserError(
                "dataset.train is missing. A dataset's file names each split:\n"
                "train: {_target_: my_code.Things, split: train}"
            )
        config["dataset"] = without_own(dataset, Data, "dataset.")
    return Settings(**checked_arguments(Settings, config, "", ()))


def check_job(job: Job, world_size: int | None = None) -> Settings:
    """Everything that can be refused without opening the data or building the model."""
    settings = read_settings(job)
    with job.surroundings():
        for group, offered in OFFERED.items():
            target_of(getattr(settings, group), group)
            check(getattr(settings, group), group, offered)
        for split in ("train", "val", "test"):
            if (node := getattr(settings.dataset, split)) is not None:
                target_of(node, f"dataset.{split}")
                check(node, f"dataset.{split}")
        target_of(settings.optimizer, "optimizer")
        check(settings.optimizer, "optimizer", ("params",))
        if not isinstance(settings.optimizer.get("lr"), int | float):
            raise UserError("optimizer.lr must be a number: it is the peak learning rate.")
        require_at_least("optimizer.lr", settings.optimizer["lr"], 0)
        build(settings.logger, "logger")
        plan = settings.schedule.resolve(settings.batch_size, max(_ANY_SIZE, settings.batch_size))
        build(settings.lr, "lr", {"plan": lambda: plan})
    if settings.val_batch_size is not None:
        require_at_least("val_batch_size", settings.val_batch_size, 1)
    Slicing(world_size or settings.launch.ranks, settings.micro_batch_size).check(plan.ruler)
    return settings
