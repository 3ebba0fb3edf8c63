"""The plan as `plan.json` holds it, and as the head of a run shows it."""

import copy
from typing import Any

import numpy as np
import torch
from torch import nn

from evenstep.clock.plan import Event
from evenstep.commands.experiment import Experiment
from evenstep.errors import UserError
from evenstep.samplers.stream import MicroBatch
from evenstep.sources.labels import classes_of
from evenstep.sources.splits import is_iterable, length_of
from evenstep.training.task import summed_loss

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


def describe(experiment: Experiment) -> dict[str, Any]:
    """Builds everything but the learner, so whatever would be refused is refused here."""
    plan, splits, settings = experiment.plan, experiment.splits, experiment.settings
    ruler, size, sampler = plan.ruler, experiment.dataset_size, experiment.sampler
    micro_batches = experiment.stream.slicing.sizes(ruler.batch_sizes[0])
    experiment.curve(1)
    _ = experiment.validation
    _refuse_lone_records(experiment)
    notes = splits.notes + _ask(sampler, "notes") + _ask(experiment.loader, "notes")
    described = {
        "schedule": settings.schedule.kind,
        "length": settings.schedule.length,
        "total_steps": plan.total_steps,
        "total_records": ruler.records_after(plan.total_steps),
        "batch_size": ruler.batch_size,
        "records_per_epoch": ruler.records_per_epoch,
        "last_batch": ruler.last_batch,
        "epochs": ruler.epoch_after(plan.total_steps),
        "world_size": experiment.world_size,
        "device": experiment.ranks.device.type,
        "micro_batches": micro_batches,
        "dataset_size": size,
        "val_size": None if splits.val is None else length_of(splits.val),
        "classes": classes_of(splits.train),
        "sampler": settings.sampler["_target_"].rpartition(".")[2],
        "passes": size and plan.end_position / size,
        "passes_by_part": _ask(sampler, "passes", plan.end_position) or None,
        "loader": experiment.loader.description,
        "model": type(experiment.model).__name__,
        "parameters": sum(parameter.numel() for parameter in experiment.model.parameters()),
        "validate": None if splits.val is None else _event(plan.validation),
        "checkpoint": _event(plan.checkpoint, settings.schedule.checkpoint_every),
        "log": _event(plan.log),
        "warmup_steps": getattr(experiment.curve, "warmup_steps", None),
        "notes": notes + _batch_notes(experiment),
        "warnings": _warnings(experiment, micro_batches),
    }
    return described | {"text": _text(described, settings.optimizer["lr"])}


def _ask(part: object, method: str, *arguments: Any) -> Any:
    return getattr(part, method)(*arguments) if hasattr(part, method) else []


def _event(event: Event, written: str | None = None) -> dict[str, Any]:
    every = written or (event.every.text if event.every else "never")
    return {"every": every, "first_steps": event.first_steps(4)}


def _has(model: nn.Module, kinds: tuple[type, ...]) -> bool:
    return any(isinstance(each, kinds) and getattr(each, "p", 1) > 0 for each in model.modules())


def _batch_notes(experiment: Experiment) -> list[str]:
    kinds = {"BatchNorm": _BATCH_NORMS, "dropout": _DROPOUTS}
    found = [name for name, each in kinds.items() if _has(experiment.model, each)]
    if not found or experiment.world_size == 1 or experiment.settings.micro_batch_size:
        return []
    return [
        f"With {' and '.join(found)}, the weights depend on the number of ranks. "
        "Set micro_batch_size, and they do not."
    ]


def _warnings(experiment: Experiment, micro_batches: list[list[int]]) -> list[str]:
    plan, settings = experiment.plan, experiment.settings
    streams = is_iterable(experiment.splits.train)
    found = [] if streams else _ask(experiment.sampler, "warnings", plan.end_position)
    if idle := micro_batches.count([]):
        found.append(f"{idle} rank(s) get no micro-batch and stay idle. Lower micro_batch_size.")
    mixes = experiment.augment.mixes_records or getattr(experiment.task, "mixes_records", False)
    if mixes and settings.micro_batch_size is None:
        found.append(
            "Records are mixed or mined within a micro-batch, so the run depends on the number "
            "of ranks. Set micro_batch_size."
        )
    if getattr(experiment.curve, "warmup_steps", 0) > plan.total_steps:
        found.append("lr.warmup is longer than the run, which never reaches optimizer.lr.")
    if settings.best.patience is not None and experiment.splits.val is None:
        found.append("best.patience has no effect without validation data.")
    return found


def _refuse_lone_records(experiment: Experiment) -> None:
    """BatchNorm cannot train on one value a channel. Whether it would get one, only a try shows."""
    ruler, slicing = experiment.plan.ruler, experiment.stream.slicing
    sizes = [n for batch in ruler.batch_sizes for rank in slicing.sizes(batch) for n in rank]
    if 1 not in sizes or not _has(experiment.model, _BATCH_NORMS):
        return
    records = experiment.sampler.records_at(np.arange(1))
    loader = experiment.loader_of(experiment.feed)
    ((_, batch),) = loader.batches([MicroBatch(range(1), records, 0)])
    loader.close()
    model, task = copy.deepcopy((experiment.model, experiment.task))
    for module in (model, task):
        if isinstance(module, nn.Module):
            module.to(experiment.ranks.device).train()
    try:
        with torch.no_grad():
            summed_loss(task, model, batch)
    except ValueError as error:
        if "more than 1 value" not in str(error):
            raise
        is_short = all(1 not in rank for rank in slicing.sizes(ruler.batch_size))
        fix = "Use schedule.last_batch=carry or drop." if is_short else "Change either of them."
        cause = "schedule.last_batch=short" if is_short else "batch_size with micro_batch_size"
        raise UserError(
            f"{cause} leaves a micro-batch of one record on {slicing.world_size} rank(s), which "
            f"the model's BatchNorm cannot train on.\n{fix}"
        ) from error


def _text(plan: dict[str, Any], peak_lr: float) -> str:
    def count(number: int | None) -> str:
        return "an unknown number of" if number is None else f"{number:,}"

    def event(event: dict[str, Any]) -> str:
        *first, fourth = event["first_steps"]
        steps = [*map(count, first), "..."] if fourth < total else list(map(count, first))
        every = "at the end" if event["every"] == "never" else f"every {event['every']}"
        return f"{every}: step {', '.join([*steps, count(total)])}"

    total, epoch = plan["total_steps"], plan["records_per_epoch"]
    data = f"{count(plan['dataset_size'])} training records"
    data += f", {count(plan['val_size'])} for validation" if plan["validate"] else ""
    data += f", {len(plan['classes']):,} classes" if plan["classes"] else ""
    passes = plan["passes_by_part"] or ({"the data": plan["passes"]} if plan["passes"] else {})
    shares = dict.fromkeys(map(_share, plan["micro_batches"]))
    warmup = f", after {plan['warmup_steps']:,} warm-up step(s)" if plan["warmup_steps"] else ""
    rows = {
        "data": data,
        "sampler": ", ".join(
            [plan["sampler"], *(f"{n:,.2f} passes over {name}" for name, n in passes.items())]
        ),
        "loader": plan["loader"],
        "model": f"{plan['model']}, {plan['parameters']:,} parameters",
        "epoch": f"{epoch:,} records ({plan['schedule']}, last_batch={plan['last_batch']})"
        if epoch
        else "none (by_batches)",
        "length": f"{plan['length']}: {total:,} steps, {plan['total_records']:,} records",
        "batch": f"{plan['batch_size']:,} records: {' or '.join(shares)} per rank, "
        f"on {plan['world_size']} {plan['device']} rank(s)",
        "lr": f"peaks at {peak_lr:g}{warmup}",
        **{name: event(plan[name]) for name in ("validate", "checkpoint", "log") if plan[name]},
    }
    lines = ["Plan", *(f"  {name:<11}{text}" for name, text in rows.items())]
    lines += [f"Note: {note}" for note in plan["notes"]]
    return "\n".join(lines + [f"Warning: {warning}" for warning in plan["warnings"]])


def _share(micro_batches: list[int]) -> str:
    several = f" (in {len(micro_batches)} micro-batches)" if len(micro_batches) > 1 else ""
    return f"{sum(micro_batches):,}{several}"
