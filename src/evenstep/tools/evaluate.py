"""`evenstep eval`: scores a checkpoint."""

from contextlib import closing
from pathlib import Path
from typing import Any

from evenstep.checks.leaks import check_unseen
from evenstep.checks.records import data_of
from evenstep.config.factory import Factory
from evenstep.config.job import Job
from evenstep.config.saved import SavedRun
from evenstep.distributed.ranks import Ranks, pick_device
from evenstep.errors import UserError, nearest
from evenstep.interfaces import class_name
from evenstep.runs.trained import Trained
from evenstep.sources.kinds import unwrapped
from evenstep.sources.labels import classes_of, target_width
from evenstep.sources.parts import name_of
from evenstep.sources.splits import check_same_classes
from evenstep.tools.predictions import prediction_columns, write_columns
from evenstep.training.task import can_evaluate


def score_checkpoint(
    saved: SavedRun, job: Job, trained: Trained, split: str, predictions: Path | None
) -> dict[str, float]:
    """With `predictions`, it also writes that file, for the first of the split's sets."""
    device = pick_device("cpu" if job.config["launch"]["device"] == "cpu" else "auto")
    plan = saved.folder.read("plan")
    factory = Factory(job, Ranks(device=device), plan["world_size"])
    with job.in_workdir(), closing(factory), factory.torch_switches():
        datasets = _datasets(factory, split, plan["classes"])
        if "val" in datasets:
            check_unseen(factory, saved, trained.state, data_of(factory))
        # With the saved size, the training set need not be opened.
        augment = factory.augment(factory.plan(plan["dataset_size"]))
        model, task = factory.model(), factory.task()
        if not can_evaluate(task):
            raise UserError(f"the task {class_name(task)} has no evaluate(model, batch) to score.")
        models = trained.load(model, task, device)
        scores: dict[str, float] = {}
        validations = [
            factory.validation(each, name, augment, task) for name, each in datasets.items()
        ]
        for validation in validations:
            scores |= validation.score(models).numbers
        if predictions:
            dataset = next(iter(datasets.values()))
            count, outputs = validations[0].gather({"": models[""]}, task.predict)
            is_multi_label = target_width(dataset) is not None
            columns = prediction_columns(outputs[""], count, classes_of(dataset), is_multi_label)
            write_columns(predictions, _record_columns(dataset, count) | columns)
    return scores


def _datasets(factory: Factory, split: str, trained_on: list[str] | None) -> dict[str, Any]:
    if split == "test":
        found = {} if (test := factory.test_set()) is None else {"test": test}
    elif split == "val":
        found = factory.splits.validated
    elif split in (extra := factory.splits.extra):
        found = {f"val/{split}": extra[split]}
    else:
        raise UserError(f"--split {split} is no split. {nearest(split, ['val', 'test', *extra])}")
    if not found:
        other = "test" if split == "val" else "val"
        raise UserError(f"the dataset has no {split} split. Try --split {other}.")
    for name, dataset in found.items():
        check_same_classes(f"the {name} split", dataset, trained_on)
    return found


def _record_columns(dataset: Any, count: int) -> dict[str, Any]:
    subset = unwrapped(dataset)[1]
    columns: dict[str, Any] = {"record": range(count) if subset is None else subset.tolist()}
    if name_of(dataset, 0) is not None:
        columns["file"] = [name_of(dataset, record) for record in range(count)]
    return columns
