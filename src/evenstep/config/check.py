"""Everything about a job that can be refused without opening the data or building the model."""

from typing import Any

from evenstep.config.instantiate import check_arguments, instantiate, target_of
from evenstep.config.job import Job
from evenstep.config.settings import Settings, read_settings
from evenstep.config.typecheck import parameters_of
from evenstep.errors import UserError, require_at_least
from evenstep.interfaces import with_defaults
from evenstep.samplers.slicing import Slicing
from evenstep.tracking import Logger
from evenstep.training.optimization import check_needs_no_closure

# What the engine passes to each group's targets, if they have an argument of that name.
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


def check_job(job: Job, world_size: int | None = None) -> Settings:
    settings = read_settings(job)
    with job.in_workdir():
        for group, offered in OFFERED.items():
            _check_node(getattr(settings, group), group, offered)
        # The parameter groups are its first argument, whatever that is called.
        optimizer = target_of(settings.optimizer, "optimizer")
        check_arguments(settings.optimizer, "optimizer", list(parameters_of(optimizer) or ())[:1])
        check_needs_no_closure(optimizer)
        for split in ("train", "val", "test"):
            if (node := getattr(settings.dataset, split)) is not None:
                _check_node(node, f"dataset.{split}")
        if not isinstance(settings.optimizer.get("lr"), int | float):
            raise UserError("optimizer.lr must be a number: it is the peak learning rate.")
        require_at_least("optimizer.lr", settings.optimizer["lr"], 0)
        build_loggers(settings)
        plan = settings.schedule.resolve(settings.batch_size, max(_ANY_SIZE, settings.batch_size))
        instantiate(settings.lr, "lr", {"plan": lambda: plan})
        Slicing(world_size or settings.launch.ranks, settings.micro_batch_size).check(plan.ruler)
    if settings.val_batch_size is not None:
        require_at_least("val_batch_size", settings.val_batch_size, 1)
    return settings


def build_loggers(settings: Settings) -> dict[str, Logger]:
    made = instantiate(settings.logger, "logger")
    return {name: with_defaults(each, Logger, "logger") for name, each in made.items() if each}


def _check_node(node: Any, key: str, offered: tuple[str, ...] = ()) -> None:
    target_of(node, key)
    check_arguments(node, key, offered)
