"""From a loss spike or a wrong label to its record, and on without it."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

from evenstep.reports.spikes import find_spikes
from evenstep.rng import seed_globals
from evenstep.sources import ArrayDataset
from evenstep.tracking.losses import Losses
from support.files import class_folders, put
from support.runs import column, read_json, steps_with, weights
from toys.own import Blobs, Stoppable, batches, mlp, own

from evenstep_lab.datasets import fashion_sample

LONG = ("schedule.length=48batches", "schedule.checkpoint_every=12batches")


class OneBad(Blobs):
    """Step 41 reads record 323."""

    def __init__(self, size):
        super().__init__(12 * size)
        self.x[323:324] *= -300


class Squares(Stoppable):
    def logits(self, model, inputs):
        return model(inputs) + inputs[:, :3] / 10


class Streamed(torch.utils.data.IterableDataset):
    def __init__(self, size):
        self.rows = OneBad(size)

    def __len__(self):
        return len(self.rows)

    def __iter__(self):
        return map(self.rows.__getitem__, range(len(self.rows)))


def plain(skipped, steps=48):
    seed_globals(0, "model", 0)
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for step, batch in enumerate(batches(OneBad(32), steps), 1):
        if step not in skipped:
            optimizer.zero_grad()
            (Squares().loss(model, batch)[0] / 8).backward()
            optimizer.step()
    return model


def assert_is_plain(run, skipped):
    torch.testing.assert_close(dict(weights(run)), dict(plain(skipped).state_dict()))


def test_a_spike_is_marked_traced_to_its_record_and_left_out(cli, refused):
    cli("train", *own(task=Squares, data=OneBad), *LONG, "hydra.run.dir=run")
    assert re.findall(r"Spike at step (\d+)", cli("report", "run").out) == ["41"]
    assert "A spike at step 41" in Path("run/report.html").read_text()

    lines = cli("replay", "run", "--step=41").out.splitlines()
    at = next(n for n, line in enumerate(lines) if line.split() == ["loss", "record", "label"])
    found = {int(line.split()[1]): float(line.split()[0]) for line in lines[at + 1 : at + 9]}
    inputs, labels = list(batches(OneBad(32), 41))[-1]
    logits = Squares().logits(plain((), 40), inputs)
    expected = functional.cross_entropy(logits, labels, reduction="none").tolist()
    assert next(iter(found)) == 323
    assert [found[n] for n in range(320, 328)] == pytest.approx(expected, rel=5e-3, abs=1e-4)

    skip = "skip_steps=[[41,42]]"
    assert "trained on step 41" in refused("fork", "run", skip, "--checkpoint=last")
    assert "step-36.pt, at step 36" in cli("fork", "run", skip, "hydra.run.dir=fork").out
    assert_is_plain("fork", (41, 42))
    assert "to the bit" in cli("replay", "fork").out
    assert "they part at step 41" in cli("diff", "run", "fork", status=1).out

    # No checkpoint of the fork, nor of its parent, is early enough.
    cli("fork", "fork", "skip_steps=[[3,3],[41,42]]", "hydra.run.dir=again")
    assert read_json("again/run.json")["parent"]["step"] == 0
    assert_is_plain("again", (3, 41, 42))


@pytest.mark.parametrize("data", [OneBad, Streamed])
def test_skipped_steps_keep_their_events_and_the_others_their_records(cli, data):
    often = ("schedule.log_every=1batch", "schedule.validate_every=4batches", "micro_batch_size=4")
    skip = "skip_steps=[[4,5]]"
    cli("train", *own(task=Squares, data=data), *LONG, *often, skip, "hydra.run.dir=run")
    assert_is_plain("run", (4, 5))
    assert steps_with("run", "train/loss")[:5] == [1, 2, 3, 6, 7]
    assert steps_with("run", "val/loss")[0] == 4 and len(column("run", "lr")) == 48


@pytest.mark.parametrize("value", ["[4,5]", "[[5,4]]", "[[0,1]]", "[[4]]", "[[9,9]]", "4"])
def test_bad_skip_steps_are_refused(refused, value):
    assert "skip_steps" in refused("train", *own(), f"skip_steps={value}")


@pytest.mark.parametrize("seed", range(5))
def test_noise_and_a_falling_loss_are_no_spikes(seed):
    draws, steps = np.random.default_rng(seed), np.arange(1, 5001)
    losses = (0.2 + 2 * np.exp(-steps / 100)) * draws.gamma(12, 1 / 12, len(steps))
    assert find_spikes(Losses(1, {"loss": losses})) == []
    losses[[999, 1000, 1009]] = 3, 2, np.inf
    assert [each.step for each in find_spikes(Losses(1, {"loss": losses}))] == [1000, 1010]


def test_eval_gives_each_training_records_loss_and_draws_the_worst(cli):
    photos = ("dataset=image_folder", f"dataset.root={class_folders('photos')}", "augment.size=8")
    cli("train", *photos, "batch_size=6", "schedule.length=2batches", "hydra.run.dir=run")
    printed = cli("eval", "run", "--split=train", "--predictions=out.csv").out
    with Path("out.csv").open() as file:
        rows = list(csv.DictReader(file))
    for row in (row for row in rows if row["label"] == row["prediction"]):
        assert float(row["loss"]) == pytest.approx(-np.log(float(row["confidence"])), abs=1e-5)
    assert f"train/loss {np.mean([float(row['loss']) for row in rows]):.4f}" in printed
    assert len(rows) == 18 and Path("out-worst.png").exists()


def wrong_labels():
    """The sample, with another class for every twentieth record."""
    data = fashion_sample("train")
    labels = np.array(data.targets)
    labels[::20] = (labels[::20] + np.random.default_rng(0).integers(1, 10, 250)) % 10
    return ArrayDataset(data.x, labels)


@pytest.mark.slow
def test_most_planted_wrong_labels_have_the_highest_losses(cli):
    data = (f"dataset.train._target_={__name__}.wrong_labels", "~dataset.train.split")
    cli("train", *data, "schedule.length=2epochs", "dataset.test=null", "hydra.run.dir=run")
    cli("eval", "run", "--split=train", "--predictions=out.csv")
    with Path("out.csv").open() as file:
        rows = sorted(csv.DictReader(file), key=lambda row: -float(row["loss"]))
    assert sum(int(row["record"]) % 20 == 0 for row in rows[:250]) > 125


@pytest.mark.parametrize("packing", ["stream", "documents"])
def test_show_prints_tokens_as_text_with_their_documents(cli, packing):
    pytest.importorskip("datasets")
    put(
        "data/train.jsonl", '{"q": "a? ", "text": "one\\ntwo"}\n{"q": "b? ", "text": "three"}\n' * 3
    )
    keys = ["dataset=tokens", "dataset.root=data", "dataset.tokenizer=bytes", "dataset.context=20"]
    keys += [f"dataset.packing={packing}", *["dataset.prompt_column=q"] * (packing != "stream")]
    rest = ("sampler=sequential", "batch_size=1", "dataset.val_fraction=0", "augment=none")
    printed = cli("show", *keys, *rest).out
    first = "one\\ntwo" if packing == "stream" else "a? «one\\ntwo»"
    assert f"[train.jsonl, line 1] {first}\n  [train.jsonl, line 2] " in printed
