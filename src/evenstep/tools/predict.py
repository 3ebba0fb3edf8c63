"""`evenstep predict`: a run's predictions for unlabelled data, on any number of ranks."""

from contextlib import closing
from pathlib import Path
from typing import Any

import yaml

from evenstep.augment import Augment, ResizedCrop
from evenstep.config.factory import Factory
from evenstep.config.instantiate import config_errors, instantiate, target_of
from evenstep.config.job import Job, Outcome
from evenstep.distributed.ranks import Ranks
from evenstep.errors import UserError
from evenstep.runs.trained import Trained
from evenstep.sources.formats.tables import TableOptions
from evenstep.sources.image_files import ImageFiles
from evenstep.sources.kinds import checked, is_iterable
from evenstep.sources.tabular.encoding import unknown_values
from evenstep.sources.tabular.rows import TableRows
from evenstep.sources.tabular.table import unlabelled_table
from evenstep.sources.unlabelled import (
    Inputs,
    describe_inputs,
    describe_item,
    unlabelled_arrays,
    unlabelled_images,
)
from evenstep.tools.predictions import prediction_columns, write_columns
from evenstep.tracking.run_folder import RunFolder

_TARGETS = ("label", "target")  # columns that only repeat the zeros which stand in for labels


def predict(job: Job, ranks: Ranks) -> Outcome:
    asked = job.predict
    assert asked is not None
    folder, source, out = RunFolder(Path(asked["run"])), Path(asked["input"]), Path(asked["out"])
    with job.in_workdir(), closing(Factory(job, ranks)) as factory, factory.torch_switches():
        with ranks.share_errors():
            plan, trained = folder.read("plan"), Trained.read(folder.path, asked["checkpoint"])
            weights = trained.choose_weights(asked["weights"], folder.read_summary())
            augment = factory.augment(factory.plan(plan["dataset_size"]))
            dataset, inputs, notes = _open(source, factory, plan, augment)
            task = factory.task()
            models = trained.load(factory.model(), task, ranks.device)
            model = models["ema/" if weights == "ema" else ""]
            validation = factory.validation(dataset, "predict", augment, task)
        count, outputs = validation.gather({"": model}, task.predict)
        with ranks.share_errors():
            if ranks.is_rank_zero:
                own = {k: v for k, v in outputs[""].items() if inputs is None or k not in _TARGETS}
                is_multi_label = inputs is not None and inputs["target"] is not None
                columns = prediction_columns(own, count, plan["classes"], is_multi_label)
                if "prediction_name" in columns:
                    columns["prediction"] = columns.pop("prediction_name")
                write_columns(out, _names(dataset, count, source, asked["as_typed"]) | columns)
                for note in notes:
                    print(f"Note: {note}")
                print(f"{count:,} predictions from {trained.describe(weights)}, are in {out}")
    return Outcome("finished")


def inputs_of(factory: Factory, plan: dict[str, Any], augment: Augment) -> Inputs | None:
    """What the training set's inputs were like, if evenstep knows all that was done to them."""
    if plan.get("inputs"):
        return plan["inputs"]
    train = factory.splits.train
    if (inputs := describe_inputs(train)) or is_iterable(train) or not augment.scales_images:
        return inputs
    return describe_item(train[0])


def _open(
    source: Path, factory: Factory, plan: dict[str, Any], augment: Augment
) -> tuple[Any, Inputs | None, list[str]]:
    if source.suffix in (".yaml", ".yml"):
        with config_errors(str(source)):
            node = yaml.safe_load(source.read_bytes())
        target_of(node, source.name)
        return factory.encoded(checked(source.name, instantiate(node, source.name))), None, []
    inputs = inputs_of(factory, plan, augment)
    if encoding := factory.facts.get("table"):
        keys = {key: factory.job.config["dataset"].get(key) for key in ("delimiter", "encoding")}
        rows = unlabelled_table(source, encoding, TableOptions(**keys))
        return rows, inputs, unknown_values(rows.cells, encoding, rows.x)
    is_array = source.suffix in (".npy", ".npz")
    if inputs is None or not (is_array or inputs["images"]):
        raise UserError(
            "evenstep cannot tell how to prepare this input as the run's dataset prepares its "
            "own.\nGive a YAML file that names a dataset with items like the validation set's: "
            "{_target_: my_code.Things, folder: new}"
        )
    if is_array:
        return unlabelled_arrays(source, inputs), inputs, []
    resizes = isinstance(getattr(augment, "base", augment), ResizedCrop)
    images, notes = unlabelled_images(source, inputs, resizes)
    return images, inputs, notes


def _names(dataset: Any, count: int, source: Path, as_typed: str) -> dict[str, Any]:
    if isinstance(dataset, TableRows):
        ids = [name for name in dataset.encoding["ids"] if name in dataset.cells.columns]
        return {"record": range(count)} | {name: dataset.cells.columns[name] for name in ids}
    if not isinstance(dataset, ImageFiles):
        return {"record": range(count)}
    paths = [Path(dataset.name_of(record)) for record in range(count)]
    if source.suffix in (".yaml", ".yml"):
        return {"path": list(map(str, paths))}
    return {"path": [str(Path(as_typed, path.relative_to(source))) for path in paths]}
