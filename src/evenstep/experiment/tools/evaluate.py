"""`evenstep eval`: scores a checkpoint."""

from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import nn

from evenstep.config.job import Job
from evenstep.config.saved import SavedRun
from evenstep.distributed.ranks import Ranks, pick_device
from evenstep.errors import UserError
from evenstep.experiment.factory import Factory
from evenstep.reports.tables import write_csv
from evenstep.sources.labels import classes_of
from evenstep.sources.parts import name_of
from evenstep.sources.splits import checked, unwrapped
from evenstep.training.checkpoints import read_checkpoint
from evenstep.training.modules import deep_copy, load_module_state
from evenstep.training.task import Task, module_of
from evenstep.training.validation import Validation


def score_checkpoint(
    saved: SavedRun, job: Job, path: Path, split: str, predictions: Path | None
) -> tuple[int, dict[str, float]]:
    """The checkpoint's step and its scores. With `predictions`, it also writes that CSV."""
    device = pick_device("cpu" if job.config["launch"]["device"] == "cpu" else "auto")
    summary, state = saved.folder.read("plan"), read_checkpoint(path)
    factory = Factory(job, Ranks(device=device), summary["world_size"])
    with job.in_workdir(), closing(factory):
        dataset = _split(factory, split, summary["classes"])
        # With the saved size, the training set need not be opened.
        augment = factory.augment(factory.plan(summary["dataset_size"]))
        model, task = factory.model(), factory.task()
        validation = factory.validation(dataset, split, augment, task)
        models = _load(model, task, state, path, device)
        scores = validation.score(models)
        if predictions:
            _predict(validation, models[""], dataset, predictions)
    return state["step"], scores


def _split(factory: Factory, split: str, trained_on: list[str] | None) -> Any:
    dataset = factory.splits.val if split == "val" else factory.dataset(split)
    if dataset is None:
        other = "test" if split == "val" else "val"
        raise UserError(f"the dataset has no {split} split. Try --split {other}.")
    if trained_on and (classes_of(dataset) or trained_on) != trained_on:
        raise UserError(
            f"the {split} split's classes are not those that the run was trained on, so its labels "
            "would mean other things.\nPoint dataset.root at data with the same classes."
        )
    return checked(split, dataset)


def _load(
    model: nn.Module, task: Task, state: dict[str, Any], path: Path, device: torch.device
) -> dict[str, nn.Module]:
    weights = {"": state["model"]} | ({"ema/": state["ema"]} if state["ema"] else {})
    models = {prefix: deep_copy(model, "ema_decay") if prefix else model for prefix in weights}
    try:
        for prefix, each in models.items():
            each.train()  # as it was saved, which matters to layers that merge weights in eval()
            load_module_state(each.to(device), weights[prefix], state["buffers"].get("model", ()))
            each.eval()
        if (module := module_of(task)) is not None:
            module.train()
            load_module_state(module.to(device), state["task"], state["buffers"].get("task", ()))
            module.eval()
    except RuntimeError as error:
        raise UserError(f"{path} does not fit the model: {error}") from error
    return models


def _predict(validation: Validation, model: nn.Module, dataset: Any, path: Path) -> None:
    count, outputs = validation.gather({"": model}, validation.task.predict)
    subset = unwrapped(dataset)[1]
    columns: dict[str, Any] = {"record": range(count) if subset is None else subset.tolist()}
    if name_of(dataset, 0) is not None:
        columns["file"] = [name_of(dataset, record) for record in range(count)]
    classes = dict(enumerate(classes_of(dataset) or ()))
    for name, values in outputs[""].items():
        if values.ndim == 0 or len(values) != count:
            raise UserError(f"the task's predict gave {name} without a row for each record.")
        if values.ndim > 1:
            rows = values.flatten(1).T.tolist()
            columns |= {f"{name}_{number}": row for number, row in enumerate(rows)}
            continue
        columns[name] = values.tolist()
        if classes and name in ("label", "prediction") and not values.is_floating_point():
            columns[f"{name}_name"] = [classes.get(label, "") for label in columns[name]]
    write_csv(path, list(columns), zip(*columns.values(), strict=True))
