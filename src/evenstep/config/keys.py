"""One table of the keys that need more than the default: a key defines the experiment.

When you add a key to a file in `conf/`, give it a row with its `before`. Otherwise runs that were
saved without it count as another experiment, and finished sweep jobs train again.
"""

from typing import Any, Literal, NamedTuple

ALWAYS = object()


class Key(NamedTuple):
    """A row of the table.

    Args:
        name: It covers the keys under it. For `before`, `*` stands for any text.
        before: For a key added since format 1, the value with which a run behaves as it did without
            it. While it has this value, it is left out of a run's identity. If its default is
            another, older runs still resume with this one.
        resume: Whether a resume may change it: `free` says how a run is carried out and not what it
            is, and `noted` leaves the records as they are.
        sweep: Whether a sweep's job is the same job under another value, unless the sweep varies
            it. `unhashed` is also left out of the digest in its folder's name, and `ignored` is in
            that of format 1, so such a job is found by its saved config.
    """

    name: str
    before: Any = ALWAYS
    resume: Literal["never", "noted", "free"] = "never"
    sweep: Literal["counts", "ignored", "unhashed"] = "counts"


_READER_KEYS = (
    *("splits", "top_level_classes", "encoding", "header", "image_dir", "extension"),
    *("path_column", "label_column", "weight_column", "split_column"),
    *("label_type", "label_separator", "image_member", "label_member", "label_field"),
    *("cache_gb", "group_column", "delimiter", "quoting"),
    *("messages_column", "pair_column", "target_column", "dtype"),
)
# An older run may need these to confirm its reading. The check of the data refuses another.
_CONFIRM_A_READING = (
    *("top_level_classes", "label_type", "label_member"),
    *("encoding", "delimiter", "quoting", "split_column"),
)

KEYS = [
    # The step
    Key("batch_ramp", None),
    Key("micro_batch_size", resume="noted"),
    Key("val_batch_size", resume="free"),
    Key("exact", False),
    Key("tf32", None),
    Key("sync_batchnorm", None),
    Key("compile", resume="free"),
    Key("compile_mode", None, "free"),
    Key("cudnn_benchmark", False, "free", "unhashed"),
    Key("channels_last", False, "free", "unhashed"),
    Key("find_unused_parameters", resume="free"),
    Key("keep_in_eval", []),
    Key("train_step", None),
    Key("skip_steps", []),
    Key("model.classes", None),
    Key("task.as_chat", False),
    Key("optimizer.fused", resume="free"),
    Key("optimizers", {}),
    Key("param_groups.layer_decay", None),
    Key("param_groups.layers", None),
    Key("parallel.kind", "ddp", "free"),
    Key("parallel.blocks", None, "free"),
    Key("parallel.min_block_size", 1_000_000, "free"),
    Key("parallel.activation_checkpointing", False, "free"),
    Key("parallel.shard_ranks", None, "free"),
    Key("parallel.half_weights", False, "noted"),
    Key("parallel.meta_init", False, "noted"),
    # The data
    Key("dataset.root", resume="noted"),
    Key("dataset.download", resume="free", sweep="ignored"),
    Key("dataset.cache_gb", resume="free", sweep="unhashed"),
    Key("dataset.lanes", None),
    Key("dataset.token_budget", None),
    Key("dataset.*streaming", False),
    Key("dataset.extra_val", {}, "noted"),
    Key("dataset.default_val_fraction", None),
    Key("dataset.split_by", "name"),
    *(Key(f"dataset.{under}{name}", None) for name in _READER_KEYS for under in ("", "*.")),
    *(Key(f"dataset.{name}", resume="noted") for name in _CONFIRM_A_READING),
    Key("sampler.stages", None),
    Key("sampler.encoding", None, "noted"),
    Key("sampler.header", None),
    Key("sampler.delimiter", None),
    Key("augment.*masks", True),
    Key("augment.*policy", None),
    Key("augment.*policy_ops", 2),
    Key("augment.*policy_magnitude", 9),
    Key("augment.*policy_interpolation", "nearest"),
    Key("augment.*erasing", 0.0),
    Key("augment.interpolation", "bilinear"),
    Key("augment.base.interpolation", "bilinear"),
    Key("augment.*val_mode", "center"),
    Key("loader", resume="free"),
    Key("loader.workers", sweep="ignored"),
    Key("loader.prefetch", sweep="ignored"),
    # The run
    Key("schedule.length", resume="noted"),
    Key("schedule.log_every", resume="free"),
    Key("schedule.checkpoint_every", resume="free"),
    Key("schedule.validate_every", resume="free"),
    Key("best.patience", resume="noted"),
    Key("test_at_end", False, "free"),
    Key("callbacks", {}),
    Key("callbacks.samples", resume="free"),
    Key("callbacks.profiler", resume="free"),
    Key("callbacks.memory", resume="free"),
    Key("checkpoint", resume="free"),
    Key("checkpoint.keep", sweep="ignored"),
    Key("checkpoint.keep_every", None, sweep="unhashed"),
    Key("checkpoint.only_trained", False),
    Key("checkpoint.gather", True),
    Key("checkpoint.background", True, sweep="unhashed"),
    Key("checkpoint.remote", None, sweep="unhashed"),
    Key("checkpoint.remote_code", False, sweep="unhashed"),
    Key("parent.run", resume="free"),
    Key("accept", [], "free", "unhashed"),
    Key("logger", resume="free", sweep="unhashed"),
    Key("resolvers", {}, "free", "unhashed"),
    Key("search", resume="free", sweep="unhashed"),
    Key("search.pruner", None),
    Key("hydra", sweep="unhashed"),
    Key("launch", resume="free"),
    Key("launch.backend", "auto"),
    Key("launch.slots", sweep="unhashed"),
    Key("launch.max_restarts", sweep="unhashed"),
    Key("launch.time_limit", sweep="unhashed"),
    Key("launch.stall_limit", None, sweep="unhashed"),
    Key("launch.max_gpus", None, sweep="unhashed"),
    Key("launch.collective_timeout", None, sweep="unhashed"),
]
