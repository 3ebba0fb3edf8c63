"""What a release stored opens in every later one. Never write `format_1/` anew: add a folder.

It holds a run that was stopped at step 3 of 6, and the state of a `Steps` at step 3.
`expected.json` is what the unbroken ones went on to do.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

from evenstep import Steps
from support.runs import column, read_json, summary

STORED = Path(__file__).parent / "format_1"
EXPECTED = read_json(STORED / "expected.json")


@pytest.fixture(autouse=True)
def _a_copy(_in_a_folder_of_its_own):
    shutil.copytree(STORED / "run", "run")


def test_the_run_goes_on_with_the_same_records_and_losses(cli):
    table = cli("show", "run", "--step=4").out.splitlines()[2:-1]
    assert [int(line.split()[2]) for line in table] == EXPECTED["records of step 4"]
    assert "at step 3" in cli("resume", "run").out
    assert column("run", "train/loss") == pytest.approx(EXPECTED["losses"], abs=1e-3)


def test_the_run_can_be_scored_reported_and_forked(cli):
    scores = json.loads(cli("eval", "run", "--json").out)
    assert scores["val/loss"] == pytest.approx(summary("run")["best"]["val/loss"], abs=1e-4)
    assert "interrupted" in cli("report", "run").out
    cli("fork", "run", "hydra.run.dir=fork")
    assert column("fork", "step") == [4, 5, 6]


@pytest.mark.parametrize("name", ["run.json", "checkpoints/last.pt"])
def test_a_file_from_a_later_release_is_refused(refused, name):
    if name == "run.json":
        Path("run/run.json").write_text(json.dumps(read_json("run/run.json") | {"format": 99}))
    else:
        torch.save({"format": 99}, "run/checkpoints/last.pt")
    assert "format 99" in refused("resume", "run")


def test_steps_go_on_from_a_stored_state():
    steps = Steps(range(20), 4, "6batches", workers=0)
    steps.load_state_dict(read_json(STORED / "steps.json"))
    assert [batch.tolist() for batch in steps] == EXPECTED["batches of steps"]
