"""`evenstep show`: the records of any step, without training."""

from pathlib import Path

import numpy as np

from evenstep.config.factory import Factory
from evenstep.errors import UserError
from evenstep.reports.tables import aligned
from evenstep.samplers.stream import MicroBatch
from evenstep.sources.kinds import is_iterable, length_of
from evenstep.sources.labels import classes_of, targets_of
from evenstep.sources.parts import name_of
from evenstep.tracking.picture import MOST_IMAGES, as_pictures, draw_grid


def show_step(factory: Factory, step: int, out: Path) -> None:
    train = factory.splits.train
    plan = factory.plan(length_of(train))
    augment = factory.augment(plan)
    pipeline = factory.pipeline(train, plan, augment)
    slicing = pipeline.stream.slicing
    if step not in plan.steps():
        raise UserError(f"--step {step}, but the run has the steps 1 to {plan.total_steps:,}.")
    batch = plan.ruler.positions(step)
    records = pipeline.stream.sampler.records_at(np.arange(batch.start, batch.stop))
    dealt = [(rank, at) for rank in range(slicing.world_size) for at in slicing.deal(batch, rank)]
    micro_batches = [
        MicroBatch(at, records[at.start - batch.start : at.stop - batch.start], batch.start)
        for _, at in dealt
    ]
    labels = _labels(train, records)
    ranks = [rank for rank, at in dealt for _ in at]
    rows = [
        [position, rank, "-" if is_iterable(train) else record, label, name_of(train, record) or ""]
        for position, rank, record, label in zip(
            batch, ranks, records.tolist(), labels, strict=True
        )
    ]
    print(f"Step {step:,} of {plan.total_steps:,}")
    print(aligned(["position", "rank", "record", "label", "file"], rows))

    loaded = pipeline.loader.batches(micro_batches)
    pictures = [each for _, data in loaded for each in as_pictures(data, augment)]
    if not pictures:
        print("The records are not images, so there is no picture.")
        return
    try:
        draw_grid(pictures, [f"{row[2]}: {row[3]}".rstrip(": ") for row in rows], out)
    except OSError as error:
        raise UserError(f"--out {out} cannot be written: {error.strerror}.") from error
    some = f"the first {MOST_IMAGES} records" if len(pictures) > MOST_IMAGES else "them"
    print(f"{out} shows {some} as augmented.")


def _labels(dataset: object, records: np.ndarray) -> list[str]:
    if is_iterable(dataset) or (targets := targets_of(dataset)) is None:
        return [""] * len(records)
    names = dict(enumerate(classes_of(dataset) or ()))
    return [names.get(label, str(label)) for label in targets[records].tolist()]
