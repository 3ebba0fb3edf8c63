"""The config as typed settings. A group that names a `_target_` stays a dict."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

import torch

from evenstep.checkpoints.saving import CheckpointConfig
from evenstep.clock import Plan, Schedule
from evenstep.clock.durations import DurationText, wall_time
from evenstep.clock.ramp import RampStage
from evenstep.config.job import Job
from evenstep.config.typecheck import checked_arguments
from evenstep.distributed.ranks import Joining
from evenstep.errors import UserError, nearest, require_at_least, require_at_most
from evenstep.modules.blocks import ParallelConfig
from evenstep.names import is_under
from evenstep.refusals import CHECKS
from evenstep.samplers.slicing import exact_micro_batch_size
from evenstep.sources.holdout import Holdout
from evenstep.training.best import BestConfig
from evenstep.training.optimizer_specs import OptimizerSpec, read_specs
from evenstep.training.step_config import StepConfig

Node = dict[str, Any]
MAX_JOBS = 10_000  # of one sweep
_ANY_SIZE = 10**6  # stands for the dataset's length until it is known


@dataclass(frozen=True, kw_only=True)
class DatasetConfig(Holdout):
    train: Node
    val: Node | None = None
    test: Node | None = None
    extra_val: dict[str, Node | None] = field(default_factory=dict)
    lanes: int | None = None
    token_budget: int | None = None
    collate: Node | None = None
    mean: list[float] | None = None
    std: list[float] | None = None


@dataclass(frozen=True)
class LaunchConfig:
    nproc: int | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    max_gpus: int | None = None
    backend: Literal["auto", "gloo"] = "auto"
    collective_timeout: DurationText | None = None
    max_restarts: int = 0
    time_limit: DurationText | None = None
    stall_limit: DurationText | None = None
    slots: int | None = None

    def __post_init__(self) -> None:
        for key, least in {"nproc": 1, "max_gpus": 1, "max_restarts": 0, "slots": 1}.items():
            if (value := getattr(self, key)) is not None:
                require_at_least(f"launch.{key}", value, least)
        require_at_most("launch.nproc", self.nproc or 1, 1024)
        wall_time("launch.stall_limit", self.stall_limit)
        wall_time("launch.collective_timeout", self.collective_timeout)

    @property
    def joining(self) -> Joining:
        timeout = wall_time("launch.collective_timeout", self.collective_timeout)
        return Joining(self.device, self.backend == "gloo", timeout)

    @property
    def gpus(self) -> int:
        return 0 if self.device == "cpu" else torch.cuda.device_count()

    @property
    def ranks(self) -> int:
        return self.nproc or min(self.gpus, self.max_gpus or self.gpus) or 1


@dataclass(frozen=True)
class ParentConfig:
    run: str | None = None
    checkpoint: str | None = "last"
    take: Literal["all", "weights"] = "all"


@dataclass(frozen=True)
class SearchConfig:
    space: dict[str, str]
    trials: int = 20
    seed: int = 0
    pruner: str | dict[str, Any] | None = None

    def __post_init__(self) -> None:
        require_at_least("search.trials", self.trials, 1)
        require_at_most("search.trials", self.trials, MAX_JOBS)


@dataclass(frozen=True, kw_only=True)
class Settings(StepConfig):
    batch_size: int
    batch_ramp: list[RampStage] | None = None
    val_batch_size: int | None = None
    deterministic: bool = False
    tf32: bool | None = None
    cudnn_benchmark: bool = False
    channels_last: bool = False
    sync_batchnorm: bool | None = None
    test_at_end: bool = False
    accept: list[str] = field(default_factory=list)
    dataset: DatasetConfig
    schedule: Schedule
    best: BestConfig = field(default_factory=BestConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    parent: ParentConfig = field(default_factory=ParentConfig)
    launch: LaunchConfig = field(default_factory=LaunchConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    search: SearchConfig | None = None
    augment: Node
    sampler: Node
    loader: Node
    model: Node
    task: Node
    optimizer: Node
    lr: Node
    train_step: Node | None = None
    resolvers: dict[str, str] = field(default_factory=dict)
    logger: dict[str, Node | None] = field(default_factory=dict)
    optimizers: dict[str, Node | None] = field(default_factory=dict)
    callbacks: dict[str, Node | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dataset.token_budget is not None:
            if self.micro_batch_size not in (None, 1):
                raise UserError(
                    "under dataset.token_budget, a micro-batch is one bucket.\n"
                    "Set micro_batch_size=null. batch_size is the number of buckets in a step."
                )
            object.__setattr__(self, "micro_batch_size", 1)
        if self.exact and self.micro_batch_size is None and self.batch_size > 0:
            object.__setattr__(self, "micro_batch_size", exact_micro_batch_size(self.batch_size))

    @property
    def syncs_batchnorm(self) -> bool:
        """On several ranks."""
        return self.micro_batch_size is None if self.sync_batchnorm is None else self.sync_batchnorm

    def rough_plan(self) -> Plan:
        """Before the data is open, when epochs and tokens are only guessed at."""
        return self.schedule.resolve(self.batch_size, max(_ANY_SIZE, self.batch_size), 1)

    @property
    def optimizer_specs(self) -> dict[str, OptimizerSpec]:
        return read_specs(self.optimizer, self.optimizers)


def read_settings(job: Job) -> Settings:
    """A key of the user's own is allowed where another key refers to it."""

    def without_user_keys(node: Node, kind: type, prefix: str) -> Node:
        known = {each.name for each in fields(kind)}

        def is_referred_to(key: str) -> bool:
            return any(is_under(each, (key, prefix + key)) for each in job.references)

        return {key: v for key, v in node.items() if key in known or not is_referred_to(str(key))}

    config = without_user_keys(job.config, Settings, "")
    if isinstance(dataset := config.get("dataset"), dict):
        if "_target_" in dataset or dataset.get("train") is None:
            raise UserError(
                "dataset.train is missing. A dataset's file names each split:\n"
                "train: {_target_: my_code.Things, split: train}"
            )
        config["dataset"] = without_user_keys(dataset, DatasetConfig, "dataset.")
    settings = Settings(**checked_arguments(Settings, config, "", ()))
    for name in (name for name in settings.accept if name not in CHECKS):
        raise UserError(f"accept names {name}, which is no check. {nearest(name, CHECKS)}")
    return settings
