"""`evenstep show`: the records of any step, without training."""

from pathlib import Path

import numpy as np

from evenstep.config.factory import Factory
from evenstep.errors import UserError
from evenstep.reports.tables import aligned, printable
from evenstep.samplers.stream import MicroBatch
from evenstep.sources.kinds import length_of
from evenstep.sources.text.huggingface import IGNORED
from evenstep.sources.text.token_rows import Batch, marked_text
from evenstep.sources.text.token_stream import TokenStream
from evenstep.storage import writing_output
from evenstep.tools.records import HEADINGS, caption, record_rows, texts_of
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
    ranks = [rank for rank, at in dealt for _ in at]
    described = record_rows(train, records)
    rows = [[*place, *row] for *place, row in zip(batch, ranks, described, strict=True)]
    print(f"Step {step:,} of {plan.total_steps:,}")
    print(aligned(["position", "rank", *HEADINGS], rows))

    loaded = pipeline.loader.batches(micro_batches)
    if isinstance(train, TokenStream):  # whose rows are known only once they are read
        for micro_batch, data in loaded:
            _print_rows(train.tokenizer, micro_batch.positions, data)
        return
    pictures = [each for _, data in loaded for each in as_pictures(data, augment)]
    if not pictures:
        if not _print_texts(train, records):
            print("The records are not images, so there is no picture.")
        return
    with writing_output(f"--out {out}"):
        draw_grid(pictures, list(map(caption, described)), out)
    some = f"the first {MOST_IMAGES} records" if len(pictures) > MOST_IMAGES else "them"
    print(f"{out} shows {some} as augmented.")


def _print_rows(tokenizer: str, positions: range, batch: Batch) -> None:
    ids = batch["input_ids"].cpu().numpy()
    are_learned = batch.get("labels", batch["input_ids"]).cpu().numpy() != IGNORED
    for position, tokens, is_learned in zip(positions, ids, are_learned, strict=True):
        print(f"\nPosition {position}\n  {printable(marked_text(tokenizer, tokens, is_learned))}")


def _print_texts(dataset: object, records: np.ndarray) -> bool:
    """Returns whether there were any."""
    found = {record: texts_of(dataset, record) for record in records.tolist()}
    for record, texts in found.items():
        if texts:
            print(f"\nRecord {record}")
        for source, text in texts:
            print("  " + printable(f"[{source}] {text}" if source else text))
    return any(found.values())
