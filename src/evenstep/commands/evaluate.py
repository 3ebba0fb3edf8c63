"""`evenstep eval`: scores a checkpoint."""

import argparse
import copy
import json
import sys
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import Any

from torch import nn

from evenstep.commands.config.request import read_request
from evenstep.commands.config.saved import SavedRun
from evenstep.commands.experiment import Experiment
from evenstep.errors import UserError
from evenstep.sources.labels import classes_of
from evenstep.sources.parts import name_of
from evenstep.sources.splits import checked, unwrapped
from evenstep.tracking.console import scores_text
from evenstep.tracking.metrics_file import finite
from evenstep.tracking.tables import write_csv
from evenstep.training.checkpoints import Checkpoints, read_checkpoint
from evenstep.training.ranks import Ranks, pick_device
from evenstep.training.validation import Validation


def evaluate(options: argparse.Namespace, arguments: list[str]) -> int:
    saved = SavedRun.open(options.run)
    checkpoints = Checkpoints(saved.folder.path)
    path = checkpoints.named(
        options.checkpoint or ("best" if checkpoints.best.exists() else "last")
    )
    predictions = options.predictions and Path(options.predictions).absolute()
    for job in saved.same_run(read_request(arguments)):
        device = pick_device("cpu" if job.config["launch"]["device"] == "cpu" else "auto")
        plan, state = saved.folder.read("plan"), read_checkpoint(path)
        experiment = Experiment(job, Ranks(device=device), plan["world_size"])
        experiment.dataset_size = plan["dataset_size"]  # so the training set need not be opened
        with job.surroundings(), closing(experiment), redirect_stdout(sys.stderr):
            dataset = _split(experiment, options.split, plan["classes"])
            validation = experiment.validation_on(dataset, options.split)
            models = _models(experiment, state, path)
            scores = validation.score(models)
            if predictions:
                _predict(validation, models[""], dataset, predictions)
        if options.json:
            print(json.dumps({"checkpoint": path.name, "step": state["step"], **finite(scores)}))
            continue
        records = int(scores[f"{options.split}/records"])
        print(f"{path.name}, of step {state['step']}, on {records:,} records")
        print(scores_text(scores, options.split))
        if predictions:
            print(f"The predictions are in {predictions}")
    return 0


def _split(experiment: Experiment, split: str, trained_on: list[str] | None) -> Any:
    dataset = experiment.splits.val if split == "val" else experiment.load_split(split)
    if dataset is None:
        other = "test" if split == "val" else "val"
        raise UserError(f"the dataset has no {split} split. Try --split {other}.")
    if trained_on and (classes_of(dataset) or trained_on) != trained_on:
        raise UserError(
            f"the {split} split's classes are not those that the run was trained on, so its labels "
            "would mean other things.\nPoint dataset.root at data with the same classes."
        )
    return checked(split, dataset)


def _models(experiment: Experiment, state: dict[str, Any], path: Path) -> dict[str, nn.Module]:
    weights = {"": state["model"]} | ({"ema/": state["ema"]} if state["ema"] else {})
    models = {prefix: copy.deepcopy(experiment.model) for prefix in weights}
    try:
        for prefix, model in models.items():
            model.to(experiment.ranks.device).load_state_dict(weights[prefix])
        if isinstance(experiment.task, nn.Module):
            experiment.task.to(experiment.ranks.device).load_state_dict(state["task"])
    except RuntimeError as error:
        raise UserError(f"{path} does not fit the model: {error}") from error
    return models


def _predict(validation: Validation, model: nn.Module, dataset: Any, path: Path) -> None:
    if not hasattr(validation.task, "predict"):
        raise UserError(
            f"--predictions needs {type(validation.task).__name__}.predict(model, batch), which "
            "returns a dict of tensors with a row for each record."
        )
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
