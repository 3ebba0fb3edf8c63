"""What makes two configs the same experiment. Resume, fork, sweeps and reports all ask here.

When you add a key to a file in `conf/`, add it to `NEUTRAL` too. Otherwise runs that were saved
without it count as another experiment, and finished sweep jobs train again.
"""

import functools
import hashlib
import json
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from evenstep.config.trees import Config, flatten
from evenstep.names import is_under
from evenstep.secret_values import may_stand_for

_READER_KEYS = (
    *("splits", "top_level_classes", "encoding", "header", "image_dir", "extension"),
    *("path_column", "label_column", "weight_column", "split_column"),
    *("label_type", "label_separator", "image_member", "label_member", "label_field"),
    *("cache_gb", "group_column", "delimiter", "quoting"),
)
# Each key added since format 1, and the value with which a run behaves as it did without the key.
# While a key has this value, it is left out of the identity. If its default is another value,
# older runs still resume with this one, and a `train` with the default is a new experiment.
# `*` stands for any text, as in `dataset.*.encoding`.
NEUTRAL: dict[str, Any] = {
    "keep_in_eval": [],
    "augment.*masks": True,
    "augment.*policy": None,
    "augment.*policy_ops": 2,
    "augment.*policy_magnitude": 9,
    "augment.*policy_interpolation": "nearest",
    "augment.*erasing": 0.0,
    "launch.stall_limit": None,
    "resolvers": {},
    "search.pruner": None,
    "batch_ramp": None,
    "dataset.lanes": None,
    "sampler.stages": None,
    "checkpoint.only_trained": False,
    "checkpoint.background": True,
    "checkpoint.gather": True,
    "checkpoint.remote": None,
    "checkpoint.remote_code": False,
    "parallel.kind": "ddp",
    "parallel.blocks": None,
    "parallel.min_block_size": 1_000_000,
    "parallel.activation_checkpointing": False,
    "parallel.shard_ranks": None,
    "parallel.half_weights": False,
    "parallel.meta_init": False,
    "exact": False,
    "tf32": None,
    "cudnn_benchmark": False,
    "channels_last": False,
    "sync_batchnorm": False,
    "compile_mode": None,
    "launch.max_gpus": None,
    "launch.backend": "auto",
    "launch.collective_timeout": None,
    "optimizers": {},
    "callbacks": {},
    "train_step": None,
    "test_at_end": False,
    "dataset.extra_val": {},
    "param_groups.layer_decay": None,
    "param_groups.layers": None,
    **dict.fromkeys(("sampler.encoding", "sampler.header", "sampler.delimiter")),
    "accept": [],
    "dataset.default_val_fraction": None,
    "dataset.split_by": "name",
    "augment.interpolation": "bilinear",
    "augment.base.interpolation": "bilinear",
    "augment.*val_mode": "center",
    "model.classes": None,
    **{f"dataset.{under}{key}": None for key in _READER_KEYS for under in ("", "*.")},
}

# These say how a run is carried out, and not what it is. A resume may change them freely.
FREE_AT_RESUME = (
    *("launch", "loader", "logger", "checkpoint", "compile", "search", "val_batch_size"),
    *("find_unused_parameters", "dataset.download", "parent.run", "resolvers"),
    *("cudnn_benchmark", "channels_last", "compile_mode", "optimizer.fused"),
    *("parallel.kind", "parallel.blocks", "parallel.min_block_size", "parallel.shard_ranks"),
    *("parallel.activation_checkpointing", "dataset.cache_gb"),
    *("accept", "test_at_end", "callbacks.samples", "callbacks.profiler", "callbacks.memory"),
    *("schedule.log_every", "schedule.checkpoint_every", "schedule.validate_every"),
)
# These leave the records as they are. A resume may change them, and says so.
NOTED_AT_RESUME = (
    *("schedule.length", "dataset.root", "micro_batch_size", "best.patience"),
    *("dataset.extra_val", "parallel.half_weights", "parallel.meta_init"),
    # An older run may need these to confirm its reading. The check of the data refuses another.
    *("dataset.top_level_classes", "dataset.label_type", "dataset.label_member"),
    *("dataset.encoding", "dataset.delimiter", "dataset.quoting", "dataset.split_column"),
    "sampler.encoding",
)
# A change to one of these gives a finished run more to do.
EXTENDS_A_RUN = ("schedule.length", "best.patience")

# A fork keeps its parent's optimizer state, and its place in an iterable, unless these change.
DEFINES_THE_OPTIMIZER = ("optimizer._target_", "optimizers", "param_groups", "task._target_")
DEFINES_THE_STREAM = ("dataset", "sampler", "seed")

# A sweep's job is the same job under other values of these, unless the sweep varies them.
NOT_IN_A_DIGEST = (
    *("hydra", "logger", "search", "resolvers", "accept"),
    *("launch.slots", "launch.max_restarts", "launch.time_limit", "launch.stall_limit"),
    *("launch.max_gpus", "launch.collective_timeout", "cudnn_benchmark", "channels_last"),
    *("checkpoint.remote", "checkpoint.remote_code", "checkpoint.background", "dataset.cache_gb"),
)
# And of these. They are in the digest of format 1, so such a job is found by its saved config.
NOT_IN_A_JOB = (
    *NOT_IN_A_DIGEST,
    *("loader.workers", "loader.prefetch", "checkpoint.keep", "dataset.download"),
)
# A search is the same search under other values of these.
NOT_IN_A_SEARCH = ("hydra", "logger", "search", "launch", "accept")
# Raise it when `migrate.py` starts to change what a saved config says. An earlier job's folder is
# then found by its migrated config alone, and one that now means another experiment is left alone.
_MEANING = 2

Differences = dict[str, tuple[Any, Any]]  # by key: the old value and the new one


def job_digest(written: Config, resolve: Callable[[str], Any], varied: tuple[str, ...] = ()) -> str:
    """Names a sweep's job. `written` is its config before interpolation, and `resolve` a key's."""
    flat = flatten(written).items()
    counted = {k: v for k, v in flat if is_under(k, varied) or not is_under(k, NOT_IN_A_DIGEST)}
    text = json.dumps([_MEANING, _canonical(counted, resolve)], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def differences(
    old: Config, new: Config, old_links: Mapping[str, str], new_links: Mapping[str, str]
) -> Differences:
    """The keys that differ. One that only repeats another key (a link) is not listed again."""
    before, after = (_canonical(flat, flat.__getitem__) for flat in (flatten(old), flatten(new)))
    shared = tuple(key for key, link in old_links.items() if link == new_links.get(key))
    added = tuple(key for key in new_links if _is_new(key, before))
    return {
        key: (before.get(key, NEUTRAL.get(key)), after.get(key, NEUTRAL.get(key)))
        for key in before | after
        if not _is_same_value(before.get(key), after.get(key))
        if not is_under(key, shared + added)
    }


def refused_at_resume(changes: Differences, config: Config) -> Differences:
    """Of the changes that are not free. Under `exact`, the cut of a batch defines the result."""
    noted = (key for key in NOTED_AT_RESUME if key != "micro_batch_size" or not config.get("exact"))
    return without(changes, tuple(noted))


def is_same_job(changes: Differences, varied: tuple[str, ...]) -> bool:
    return not without(changes, NOT_IN_A_JOB) and not touches(changes, varied)


def defining_values(config: Config, links: Mapping[str, str]) -> Config:
    """The keys that say what an experiment is. A report averages only runs that agree in them."""
    flat = flatten(config)
    return {
        key: value
        for key, value in _canonical(flat, flat.__getitem__).items()
        if not is_under(key, tuple(links))
        and not is_under(key, FREE_AT_RESUME)
        and not _is_same_value(value, None)
    }


def neutral_value(key: str) -> Any:
    return NEUTRAL.get(_added(key) or "")


def without(changes: Differences, keys: tuple[str, ...]) -> Differences:
    return {key: values for key, values in changes.items() if not is_under(key, keys)}


def touches(changes: Differences, keys: tuple[str, ...]) -> bool:
    return any(is_under(key, keys) for key in changes)


def with_added_keys(saved: Config, defaults: Config, prefix: str = "") -> Config:
    """A saved config, with the keys that `defaults` has gained since, at their neutral values."""
    filled = dict(saved)
    if "_target_" in defaults and saved.get("_target_") != defaults["_target_"]:
        return filled  # these are another class's arguments
    for name, default in defaults.items():
        if (pattern := _added(f"{prefix}{name}")) is not None:
            is_link = isinstance(default, str) and default.startswith("${")
            filled.setdefault(name, default if is_link else NEUTRAL[pattern])
        elif isinstance(default, dict) and isinstance(own := saved.get(name, {}), dict):
            if inner := with_added_keys(own, default, f"{prefix}{name}."):
                filled[name] = inner
    return filled


def _is_new(key: str, flat: Config) -> bool:
    return _added(key) is not None and not any(is_under(each, (key,)) for each in flat)


def _added(key: str) -> str | None:
    """The entry of `NEUTRAL` that stands for the key."""
    return _matching(key, tuple(NEUTRAL))


@functools.cache
def _matching(key: str, patterns: tuple[str, ...]) -> str | None:
    return next((each for each in patterns if fnmatchcase(key, each)), None)


def _canonical(flat: Config, resolve: Callable[[str], Any]) -> Config:
    def is_neutral(key: str) -> bool:
        return (pattern := _added(key)) is not None and resolve(key) == NEUTRAL[pattern]

    return {key: value for key, value in flat.items() if not is_neutral(key)}


def _is_same_value(old: Any, new: Any) -> bool:
    """Absent, null and empty are alike, but 0 and false are values. No secret is compared."""
    if may_stand_for(old, new) or may_stand_for(new, old):
        return True
    return (old or None) == (new or None) and (old == 0) == (new == 0)
