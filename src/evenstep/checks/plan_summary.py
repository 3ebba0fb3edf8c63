"""The plan as `plan.json` holds it, with its notes and warnings."""

from typing import Any

from torch import nn

from evenstep.checks.before_training import Findings
from evenstep.checks.plan_text import plan_text
from evenstep.checks.sharding import describe_parallel
from evenstep.clock import Plateau
from evenstep.clock.plan import Event
from evenstep.clock.ramp import RampRuler
from evenstep.clock.schedulers import TorchScheduler
from evenstep.config.experiment import Experiment
from evenstep.distributed.batch_norm import batch_norms
from evenstep.distributed.exact import shares_of
from evenstep.distributed.tree import walk
from evenstep.sources.kinds import is_iterable, length_of
from evenstep.sources.labels import classes_of
from evenstep.sources.unlabelled import describe_inputs
from evenstep.training.best import Best
from evenstep.training.task import phases_of

_FEW_STEPS = 20
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


def summarize(experiment: Experiment, findings: Findings) -> dict[str, Any]:
    plan, splits, settings = experiment.plan, experiment.splits, experiment.settings
    stream, loader = experiment.pipeline.stream, experiment.pipeline.loader
    ruler, size = plan.ruler, length_of(splits.train)
    micro_batches = stream.slicing.sizes(ruler.batch_sizes[0])
    warmup_steps = getattr(experiment.lr_curve, "warmup_steps", None)  # a curve is any callable
    parallel, parallel_notes = describe_parallel(
        experiment.modes.roots, experiment.blocks, experiment.factory
    )
    flops = findings.flops_per_record
    of_the_length = _of_the_length(experiment)
    # Nobody expects a few steps, or less than one pass, to reach everything.
    is_trial = plan.total_steps <= _FEW_STEPS or plan.end_position < (size or 0)
    summary = {
        "schedule": settings.schedule.kind,
        "length": settings.schedule.length,
        "total_steps": plan.total_steps,
        "total_records": ruler.records_after(plan.total_steps),
        "batch_size": ruler.batch_size,
        "batch_ramp": [[s.steps_before + 1, s.size] for s in getattr(ruler, "stretches", ())],
        "tokens_per_record": ruler.tokens_per_record,
        "records_per_epoch": ruler.records_per_epoch,
        "last_batch": ruler.last_batch,
        "epochs": ruler.epoch_after(plan.total_steps),
        "world_size": experiment.factory.world_size,
        "device": experiment.factory.ranks.device.type,
        "parallel": parallel,
        "remote": settings.checkpoint.remote,
        "micro_batches": micro_batches,
        "dataset_size": size,
        "has_val": splits.val is not None,
        "val_size": None if splits.val is None else length_of(splits.val),
        "classes": classes_of(splits.train),
        "sampler": settings.sampler["_target_"].rpartition(".")[2],
        "passes": size and plan.end_position / size,
        "passes_by_part": stream.sampler.passes(plan.end_position) or None,
        "loader": loader.description,
        "model": type(experiment.model).__name__,
        "parameters": sum(parameter.numel() for parameter in experiment.model.parameters()),
        "trainable": sum(p.numel() for p in experiment.model.parameters() if p.requires_grad),
        "flops_per_record": flops,
        "flops_per_step": flops and flops * ruler.batch_size,
        "total_flops": flops and flops * ruler.records_after(plan.total_steps),
        "inputs": describe_inputs(splits.train),
        "extra_val": {name: length_of(each) for name, each in splits.extra.items()},
        "optimizers": _optimizers(experiment),
        "phases": list(phases_of(experiment.task)),
        "train_step": settings.train_step and settings.train_step["_target_"].rpartition(".")[2],
        "callbacks": [name for name, node in settings.callbacks.items() if node],
        "best": _best(experiment.best) if experiment.validations else None,
        "lr_scale": experiment.grouping.scales,
        "held_in_eval": list(experiment.modes.held),
        "validate": _event(plan.validation) if experiment.validations else None,
        "checkpoint": _event(plan.checkpoint, settings.schedule.checkpoint_every),
        "log": _event(plan.log),
        "warmup_steps": warmup_steps,
        "decay_start": getattr(experiment.lr_curve, "decay_start", None),
        "accept": settings.accept,
        "notes": [
            *splits.notes,
            *stream.sampler.notes(),
            *loader.notes(),
            *_notes(experiment),
            *_exact_notes(experiment),
            *parallel_notes,
            *_module_notes(experiment),
            *_loop_notes(experiment),
            *findings.notes,
            *(of_the_length if is_trial else ()),
        ],
        "warnings": ([] if is_trial else of_the_length) + _warnings(experiment, micro_batches),
    }
    return summary | {"text": plan_text(summary, settings.optimizer["lr"])}


def _event(event: Event, written: str | None = None) -> dict[str, Any]:
    every = written or (event.every.text if event.every else "never")
    return {"every": every, "first_steps": event.first_steps(4)}


def _best(best: Best) -> dict[str, Any]:
    return {"metric": best.metric, "mode": best.mode}


def _optimizers(experiment: Experiment) -> dict[str, dict[str, Any]]:
    grouping = experiment.grouping
    return {
        name: {
            "kind": spec.node["_target_"].rpartition(".")[2],
            "lr": spec.lr,
            "every": spec.every,
            "parameters": sum(p.numel() for p, by in grouping.owners.items() if by == name),
        }
        for name, spec in grouping.specs.items()
    }


def _loop_notes(experiment: Experiment) -> list[str]:
    curve, notes = experiment.lr_curve, []
    if isinstance(curve, Plateau):
        notes.append(
            f"The LR depends on the scores: it drops when {experiment.best.metric} stops "
            "improving. So schedule.validate_every may not change at a resume."
        )
    if isinstance(curve, TorchScheduler) and curve.event.every is not None:
        notes.append(f"{curve.name} is stepped every {curve.event.every.text} (lr.every).")
    if experiment.splits.validated and not experiment.validations:
        notes.append("The task has no evaluate, so nothing is validated, and there is no best.pt.")
    return notes


def _module_notes(experiment: Experiment) -> list[str]:
    modes, notes = experiment.modes, list(experiment.grouping.notes)
    kinds = {"arrived in eval mode": modes.released, "are frozen": modes.frozen_but_tracking}
    for kind, names in kinds.items():
        if names:
            notes.append(
                f"{len(names)} normalization layer(s) {kind}, but their running statistics will "
                f"move. To keep them, name them or their parent: 'keep_in_eval=[{names[0]}]'"
            )
    return notes


def _notes(experiment: Experiment) -> list[str]:
    settings, roots = experiment.settings, experiment.modes.roots.values()
    if experiment.factory.world_size == 1:
        return []
    notes, has_norms = [], any(map(batch_norms, roots))
    if has_norms and settings.sync_batchnorm == bool(settings.micro_batch_size):
        notes.append(
            f"With sync_batchnorm={str(settings.sync_batchnorm).lower()}, BatchNorm's batch, and "
            "so what is learned, depends on the number of ranks."
        )
    elif has_norms and settings.syncs_batchnorm:
        notes.append("BatchNorm takes its statistics over the whole batch, on all ranks together.")
    has_dropout = any(
        isinstance(m, _DROPOUTS) and m.p > 0 for root in roots for m in root.modules()
    )
    if has_dropout and not settings.micro_batch_size:
        notes.append(
            "Dropout's masks follow the number of ranks, as they follow a seed. With "
            "micro_batch_size or exact=true they do not."
        )
    return notes


def _exact_notes(experiment: Experiment) -> list[str]:
    settings, factory, notes = experiment.settings, experiment.factory, []
    if settings.cudnn_benchmark and (settings.exact or settings.deterministic):
        notes.append("cudnn_benchmark is off, since its choice of kernels is not repeatable.")
    if not settings.exact:
        return notes
    counts = list(map(len, experiment.pipeline.stream.slicing.sizes(settings.batch_size)))
    total = sum(counts)
    if factory.shards > 1:  # a rank holds partial sums of its own slice
        copies = (walk(range(total), total)[1] - 1) / factory.shards
    else:  # while it accumulates, or else while it exchanges: what it sends and what it receives
        walks = [walk(share, total) for share in shares_of(counts)]
        received = sum(len(nodes) for nodes, _ in walks) / factory.world_size
        copies = max(max(held, len(nodes) + received) for nodes, held in walks) - 1
    size = sum(each.nbytes for each in experiment.grouping.names if each.requires_grad) / 2**20
    threads = " Each rank computes on one thread." if factory.ranks.device.type == "cpu" else ""
    return [
        *notes,
        f"exact: the bits are the same on any number of ranks, with {total} micro-batch(es) of "
        f"{settings.micro_batch_size}. That takes up to {copies * size:,.2f} MiB more on each, "
        f"which is {copies:.3g}x the gradient.{threads}",
    ]


def _of_the_length(experiment: Experiment) -> list[str]:
    """What the run is too short or too long for."""
    plan, found = experiment.plan, []
    if not is_iterable(experiment.splits.train):
        found += experiment.pipeline.stream.sampler.warnings(plan.end_position)
    ramp = plan.ruler.stretches if isinstance(plan.ruler, RampRuler) else None
    if ramp and ramp[-1].steps_before >= plan.total_steps:
        found.append("batch_ramp is as long as the run, which never reaches batch_size.")
    if getattr(experiment.lr_curve, "warmup_steps", 0) > plan.total_steps:
        found.append("lr.warmup is longer than the run, which never reaches optimizer.lr.")
    return found


def _warnings(experiment: Experiment, micro_batches: list[list[int]]) -> list[str]:
    found = []
    if idle := micro_batches.count([]):
        found.append(f"{idle} rank(s) get no micro-batch and stay idle. Lower micro_batch_size.")
    if experiment.settings.best.patience is not None and not experiment.validations:
        found.append("best.patience has no effect without validation data.")
    return found
