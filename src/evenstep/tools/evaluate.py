"""`evenstep eval`: scores a checkpoint."""

from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from evenstep.augment import Augment
from evenstep.checks.leaks import check_unseen
from evenstep.checks.records import data_of
from evenstep.config.factory import Factory
from evenstep.config.job import Job
from evenstep.config.saved import SavedRun
from evenstep.distributed.ranks import Ranks, pick_device
from evenstep.errors import UserError, nearest
from evenstep.interfaces import class_name, overrides
from evenstep.runs.trained import Trained
from evenstep.samplers.stream import MicroBatch
from evenstep.sources.buckets import without_buckets
from evenstep.sources.kinds import is_iterable, length_of, unwrapped
from evenstep.sources.labels import classes_of, target_width
from evenstep.sources.parts import name_of
from evenstep.sources.splits import check_same_classes
from evenstep.storage import writing_output
from evenstep.tools.predictions import prediction_columns, write_columns
from evenstep.tools.record_losses import cause_of, validation_loss
from evenstep.tools.records import caption, record_rows
from evenstep.tracking.picture import as_pictures, draw_grid
from evenstep.training.task import Task, can_evaluate
from evenstep.training.validation import Validation

_WORST = 48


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
            _write_predictions(factory, dataset, augment, task, models[""], predictions)
    return scores


def _write_predictions(
    factory: Factory, dataset: Any, augment: Augment, task: Task, model: nn.Module, path: Path
) -> None:
    count, outputs = 0, dict[str, Any]()
    if predicts := overrides(task, Task, "predict"):
        validation = factory.validation(dataset, "predict", augment, task)
        count, outputs = _gathered(validation, model, task.predict)
    if "loss" not in outputs:
        try:
            one_by_one = factory.validation(dataset, "predict", augment, task, batch_size=1)
            count, losses = _gathered(one_by_one, model, partial(validation_loss, task))
            outputs |= losses
        except Exception as error:
            if not predicts:
                task.predict(model, None)  # which says how to write one
            print(f"Note: There is no loss for each record: {cause_of(error)}.")
    is_multi_label = target_width(dataset) is not None
    columns = prediction_columns(outputs, count, classes_of(dataset), is_multi_label)
    write_columns(path, columns := _record_columns(dataset, count) | columns)
    if "loss" in columns and not is_iterable(dataset):
        _draw_worst(factory, dataset, augment, columns, path.with_name(f"{path.stem}-worst.png"))


def _gathered(
    validation: Validation, model: nn.Module, function: Any
) -> tuple[int, dict[str, Any]]:
    count, outputs = validation.gather({"": model}, function)
    return count, outputs[""]


def _draw_worst(
    factory: Factory, dataset: Any, augment: Augment, columns: dict[str, Any], path: Path
) -> None:
    worst = np.argsort(columns["loss"])[::-1][:_WORST]
    singles = [MicroBatch(range(n, n + 1), np.array([n]), n) for n in worst.tolist()]
    with closing(factory.loader(factory.feed(dataset, augment, False, 1))) as loader:
        pictures = [p for _, batch in loader.batches(singles) for p in as_pictures(batch, augment)]
    if len(pictures) != len(worst):
        return
    captions, guesses = [], columns.get("prediction_name")
    for n, (_, *named) in zip(worst, record_rows(dataset, worst), strict=True):
        guess = f", as {guesses[n]}" if guesses else ""
        captions.append(
            f"{caption([columns['record'][n], *named])}\n{columns['loss'][n]:.2f}{guess}"
        )
    with writing_output(path):
        draw_grid(pictures, captions, path)
    print(f"{path} shows the {len(worst)} records with the highest loss.")


def _datasets(factory: Factory, split: str, trained_on: list[str] | None) -> dict[str, Any]:
    if split == "test":
        found = {} if (test := factory.test_set()) is None else {"test": test}
    elif split == "val":
        found = factory.splits.validated
    elif split == "train":
        found = {"train": without_buckets(factory.splits.train)}
        if length_of(found["train"]) is None:
            raise UserError("dataset.train has no length, so it may never end. Give it __len__.")
    elif split in (extra := factory.splits.extra):
        found = {f"val/{split}": extra[split]}
    else:
        known = ["val", "test", "train", *extra]
        raise UserError(f"--split {split} is no split. {nearest(split, known)}")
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
