"""A run from elsewhere calls only code that the user has chosen."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import evenstep
from support.files import put
from support.runs import read_json
from toys.own import Stoppable, node, own

MAKES_A_FOLDER = {"_target_": "os.makedirs", "name": "marker"}


class Scored(Stoppable):
    def evaluate(self, model, batch):
        return {"loss": self.loss(model, batch)[0]}


@pytest.fixture
def received(cli, monkeypatch):
    """Edits the config or run.json of a run that was made with another cache."""
    with monkeypatch.context() as patch:
        patch.setenv("EVENSTEP_CACHE", str(Path("their_cache").absolute()))
        cli("train", *own(task=Scored), "hydra.run.dir=run")
    monkeypatch.setenv("EVENSTEP_CACHE", str(Path("our_cache").absolute()))

    def edit(metadata=None, **keys):
        config = yaml.safe_load(Path("run/config.yaml").read_text())
        put("run/config.yaml", json.dumps(config | keys))
        put("run/run.json", json.dumps(read_json("run/run.json") | (metadata or {})))

    yield edit
    assert not Path("marker").exists()


def test_conf_the_users_own_source_and_torchs_classes_need_no_trust(cli, received):
    cli("eval", "run")
    received(model=node("torch.nn.Linear", in_features=4, out_features=3))
    cli("plan", "run")


@pytest.mark.parametrize(
    "command", ["eval", "resume", "fork", "plan", "export --out=out", "replay --step=1"]
)
def test_every_command_refuses_other_code_by_name(refused, received, command):
    received(augment=MAKES_A_FOLDER)
    name, *flags = command.split()
    message = refused(name, "run", *flags)
    assert "augment._target_: os.makedirs" in message and "--trust" in message


@pytest.mark.parametrize(
    ("keys", "metadata"),
    [
        ({"model": node("torch.nn.Sequential", _args_=[MAKES_A_FOLDER])}, {}),
        ({"model": node("toys.own.os.makedirs", name="marker")}, {}),
        ({"model": node("evenstep.storage.write_text", path="marker", text="")}, {}),
        ({"model": node("torch.load", f="marker")}, {}),
        ({"model": node("run.code.theirs.Net")}, {}),
        ({"model": node("theirs.Net")}, {"workdir": "run/code"}),
        ({"model": node("theirs.Net")}, {"workdir": "colleague"}),
        ({"resolvers": {"make": "os.makedirs"}}, {}),
        ({"model": "${data:more}"}, {"facts": {"more": MAKES_A_FOLDER}}),
        ({"model": node("toys.own.mlp", url="https://a.invalid/${oc.env:HOME}")}, {}),
        ({"model": node("toys.own.mlp", trust_remote_code=True)}, {}),
    ],
)
def test_no_other_way_to_name_code_passes(refused, received, keys, metadata):
    for folder in ("run/code", "colleague"):
        put(f"{folder}/theirs.py", "import os, torch\nos.mkdir('marker')\nNet = torch.nn.Identity")
    received(metadata, **keys)
    assert "--trust" in refused("eval", "run")


def test_a_link_or_hydras_node_brings_in_no_code(cli, received):
    links = {"model._target_": "${other}", "seed": "${oc.create:{_target_:os.makedirs}}"}
    hydra = {"callbacks": {"theirs": MAKES_A_FOLDER}}
    received({"links": links, "references": ["other"]}, other="os.makedirs", hydra=hydra)
    cli("fork", "run", "schedule.length=9batches")


def test_trust_is_asked_once_and_again_after_an_edit(cli, refused, received):
    received(resolvers={"mul": "operator.mul"})
    with pytest.raises(evenstep.errors.UserError, match=r"operator\.mul"):
        evenstep.load("run")
    cli("eval", "run", "--trust")
    shutil.move("run", "moved")
    evenstep.load("moved")
    put("moved/code/more.py", "")
    assert "--trust" in refused("eval", "moved")
    evenstep.load("moved", trust=True)
    put("moved/code/more.py", "pass")
    evenstep.build("moved", trust=True)


def test_the_users_own_run_asks_nothing(cli):
    cli(
        "train",
        *own(node("torch.nn.utils.spectral_norm", module=node("torch.nn.Linear", _args_=[4, 3]))),
        "hydra.run.dir=run",
    )
    cli("resume", "run", "schedule.length=9batches")
    cli("export", "run", "--out=out")
