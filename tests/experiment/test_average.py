from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, update_bn

from support.runs import rows, weights
from toys.own import Blobs, Stoppable, batches, own, whole


def normed():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


class Scored(Stoppable):
    best_metric = "val/loss"

    def evaluate(self, model, batch):
        return {"loss": self.loss(model, batch)[0]}


def by_torch(*states):
    model = normed()
    averaged = AveragedModel(model)
    for state in states:
        model.load_state_dict(state)
        averaged.update_parameters(model)
    update_bn(batches(Blobs(32), steps=4), averaged)
    return averaged.module.eval()


def test_a_runs_last_checkpoints_are_averaged_as_torch_does_it(cli, refused):
    keeps = "schedule.checkpoint_every=2batches", "checkpoint.keep=4"
    cli("train", *own(normed, Scored), *keeps, "hydra.run.dir=run")
    assert "checkpoint.keep=9" in refused("average", "run", "--last=9", "--out=mean.pt")
    cli("average", "run", "--last=3", "--out=mean.pt")
    expected = by_torch(*(weights("run", name) for name in ("step-4", "step-6", "last")))
    found = torch.load("mean.pt", weights_only=True)["model"]
    torch.testing.assert_close(found, expected.state_dict())

    inputs, labels = whole(Blobs(11))
    loss = functional.cross_entropy(expected(inputs), labels).item()
    torch.save({f"module.{name}": value for name, value in found.items()}, "plain.pth")
    for name in ("mean.pt", "plain.pth"):
        assert f"val/loss {loss:.4f}" in cli("eval", "run", f"--checkpoint={name}").out
    cli("fork", "run", "--checkpoint=mean.pt", "schedule.validate_first=true", "hydra.run.dir=fork")
    assert rows("fork")[0]["val/loss"] == pytest.approx(loss)
    cli("export", "run", "--checkpoint=mean.pt", "--out=export")
    assert f"{loss:.4f}" in cli("eval", "run", "--checkpoint=export/model.safetensors").out


def test_a_soup_takes_runs_and_files_and_replaces_no_other_file(cli, refused):
    for name, rate in (("a", 0.1), ("b", 0.02)):
        cli("train", *own(normed, Scored), f"optimizer.lr={rate}", f"hydra.run.dir={name}")
        torch.save(weights(name), f"{name}.pt")
    expected = by_torch(weights("a"), weights("b")).state_dict()
    assert "--run RUN" in refused("average", "a.pt", "b.pt", "--out=soup.pt")
    for sources in (["a", "b"], ["a.pt", "b.pt", "--run=a"]):
        cli("average", *sources, "--out=soup.pt")
        torch.testing.assert_close(torch.load("soup.pt", weights_only=True)["model"], expected)

    before = Path("a.pt").read_bytes()
    assert "must be a new file" in refused("average", "a", "b", "--out=a.pt")
    assert Path("a.pt").read_bytes() == before
    torch.save(nn.Linear(2, 2).state_dict(), "other.pt")
    assert "of one model" in refused("average", "a", "other.pt", "--out=soup.pt")
    assert "does not fit" in refused("eval", "a", "--checkpoint=other.pt")


def test_runs_of_other_folds_make_no_soup(cli, refused):
    for fold in (0, 1):
        folds = "dataset.val=null", "dataset.folds=2", f"dataset.fold={fold}"
        cli("train", *own(normed, Scored), *folds, f"hydra.run.dir={fold}")
    assert "one split" in refused("average", "0", "1", "--out=soup.pt")
