"""evenstep deletes and replaces only what it wrote, and only once the replacement is whole."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.files import put
from support.runs import ROOT, contents, read_json, summary
from toys.own import Stoppable, node, own
from toys.running import TOY

RUN = "hydra.run.dir=run"


@pytest.mark.parametrize(
    "name",
    ["checkpoints/step-1000.pt", "media/figures/1.png", "summary.json", "report.html", "run.json"],
)
def test_a_folder_with_a_file_that_a_run_would_touch_is_refused(refused, name):
    put(f"run/{name}", "{}")
    assert name in refused("train", *own(), RUN)
    assert contents("run") == {Path("run", name): b"{}"}


def test_other_files_in_the_folder_stay(cli):
    names = ["checkpoints/teacher.pt", "checkpoints/shards/mine/a", "media/a.png", ".mine.partial"]
    for name in names:
        put(f"run/{name}", "mine")
    cli("train", *own(), "schedule.checkpoint_every=1batch", RUN)
    assert {Path("run", name).read_text() for name in names} == {"mine"}


def test_the_next_start_clears_what_a_kill_left(cli):
    cli("train", *own(), RUN)
    for name in (".plan.json.7.partial", "checkpoints/.last.pt.7.partial", ".staging.7.partial/a"):
        put(f"run/{name}", "")
    put("run/media/samples/.00000004.png.7.partial", "")
    cli("train", *own(), RUN)
    assert not list(Path("run").rglob("*.partial"))


@pytest.mark.parametrize("name", ["report.html", "summary.csv", "report.csv"])
def test_a_report_replaces_only_a_report(cli, refused, name):
    cli("train", *own(), "hydra.run.dir=runs/a")
    cli("report", "runs"), cli("report", "runs")
    put(f"runs/{name}", "mine")
    assert name in refused("report", "runs") and Path("runs", name).read_text() == "mine"


def test_an_export_replaces_an_earlier_one_whole_and_nothing_else(cli, refused):
    cli("train", *own(), RUN)
    put("out/classes.json", "mine"), put("out/notes.txt", "mine")
    assert "classes.json is not from an export" in refused("export", "run", "--out=out")
    Path("out/classes.json").unlink()
    cli("export", "run", "--out=out")
    listed = read_json("out/model.json")
    assert {*listed["files"], "notes.txt"} == {path.name for path in Path("out").iterdir()}

    put("out/model.onnx", "of an earlier export")
    put("out/model.json", json.dumps(listed | {"files": [*listed["files"], "model.onnx"]}))
    before = contents("out")
    assert "cannot be written" in refused("export", "run", "--out=out", f"task._target_={BLOCKS}")
    assert contents("out") == before
    cli("export", "run", "--out=out")
    assert not Path("out/model.onnx").exists() and Path("out/notes.txt").exists()


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
@pytest.mark.slow
def test_predictions_replace_only_predictions(cli, refused, name):
    cli("train", *TOY, "schedule.length=1batch", RUN)
    for _ in range(2):
        cli("eval", "run", f"--predictions={name}")
    put(name, mine := '{"path": 1}\n')
    assert "would be replaced" in refused("eval", "run", f"--predictions={name}")
    assert Path(name).read_text() == mine


class BlocksAWrite(Stoppable):
    def __init__(self):
        for stage in Path("out").glob(".*.partial"):
            (stage / "classes.json").mkdir()


BLOCKS = node(BlocksAWrite)["_target_"]


class LongCell:
    def on_end(self, context):
        context.log_table("outputs", [{"text": "x" * 140_000}])


def test_a_long_cell_breaks_no_page(cli):
    csv.field_size_limit(
        131_072
    )  # Python's default, which a reader in this process may have raised
    cli("train", *own(top={"callbacks": {"table": node(LongCell)}}), RUN)
    assert "x" * 20_000 in Path("run/report.html").read_text()


@pytest.mark.slow
def test_a_read_only_install_without_a_home_trains():
    """Paths below a file cannot be made, not even by root."""
    put("file", "")
    copy = shutil.copytree(ROOT / "src", "src", ignore=shutil.ignore_patterns("__pycache__"))
    Path("conf").symlink_to(ROOT / "conf")
    put("src/evenstep/loaders/__pycache__", "")
    variables = {k: v for k, v in os.environ.items() if "CACHE" not in k}
    variables |= {"HOME": str(Path("file/home").absolute()), "PYTHONPATH": str(copy)}
    command = [
        sys.executable,
        "-m",
        "evenstep",
        "train",
        "schedule.length=2batches",
        "model.width=4",
    ]
    subprocess.run([*command, "launch=cpu", "loader=memory", RUN], env=variables, check=True)
    assert summary("run")["status"] == "finished"
