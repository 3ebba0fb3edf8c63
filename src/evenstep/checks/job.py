"""Everything about a job that can be refused without opening the data or building the model."""

from typing import Any

from evenstep.checks.combinations import check_combinations
from evenstep.config.instantiate import check_arguments, instantiate, target_of
from evenstep.config.job import Job
from evenstep.config.lr_curve import is_torch_scheduler, make_curve
from evenstep.config.settings import Settings, read_settings
from evenstep.config.typecheck import parameters_of
from evenstep.errors import require_at_least
from evenstep.interfaces import with_defaults
from evenstep.samplers.slicing import Slicing
from evenstep.tracking import Logger

# What the engine passes to each group's targets, if they have an argument of that name.
OFFERED = {
    "augment": ("plan",),
    "sampler": (
        *("dataset", "data_source", "dataset_size", "targets", "classes", "parts"),
        *("seed", "batch_size", "records_per_epoch", "plan", "lengths"),
    ),
    "loader": ("feed", "local_ranks"),
    "model": (),
    "task": ("start_model",),
}


def check_job(job: Job, world_size: int | None = None) -> Settings:
    settings = read_settings(job)
    with job.in_workdir():
        for group, offered in OFFERED.items():
            _check_node(getattr(settings, group), group, offered)
        for spec in settings.optimizer_specs.values():
            # The parameter groups are its first argument, whatever that is called.
            optimizer = target_of(spec.node, spec.key)
            check_arguments(spec.node, spec.key, list(parameters_of(optimizer) or ())[:1])
        dataset = settings.dataset
        nodes = {f"dataset.{split}": getattr(dataset, split) for split in ("train", "val", "test")}
        nodes |= {f"dataset.extra_val.{name}": each for name, each in dataset.extra_val.items()}
        nodes |= {f"callbacks.{name}": each for name, each in settings.callbacks.items()}
        if settings.train_step is not None and isinstance(
            target_of(settings.train_step, "train_step"), type
        ):
            nodes["train_step"] = settings.train_step
        for key, node in nodes.items():
            if node is not None:
                _check_node(node, key, () if key.startswith("dataset") else ("plan",))
        check_combinations(settings)
        build_loggers(settings)
        plan = settings.rough_plan()
        settings.checkpoint.keep_event(plan)
        if not is_torch_scheduler(settings.lr):  # which needs the real number of steps
            _check_node(settings.lr, "lr", ("plan",))
            make_curve(settings.lr, plan, settings.optimizer["lr"])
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
