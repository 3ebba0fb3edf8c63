"""A run keeps its code, and `diff`, `replay` and a report notice when that has changed."""

import csv
import json
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

from support.files import put
from support.runs import column, contents, read_json, summary
from toys.edited import MINE, forget, mine, write
from toys.own import StopAt
from toys.running import EVENSTEP, Process

GELU = ("nn.ReLU(inplace=True)", "nn.GELU()")
LAYOUT = ("def net():", 'def net(\n):  # a comment\n    """And a docstring."""\n')


@pytest.fixture(autouse=True)
def _mine():
    write()
    yield
    forget()


@pytest.fixture
def train(cli):
    return lambda run, *more, **how: cli("train", *mine(), *more, f"hydra.run.dir={run}", **how)


def diff(cli, *more, status=1):
    return json.loads(cli("diff", *more, "--json", status=status).out)


def test_it_keeps_the_text_that_it_imported_and_no_other_file(train):
    put("unused.py", "x = 1\n")
    write(text=(text := MINE + "open(__file__, 'w').write('edited at once')\n"))
    train("run")
    assert Path("run/code/mine.py").read_text() == text
    assert not Path("run/code/unused.py").exists() and not Path("run/code/evenstep").exists()
    assert "evenstep==" in Path("run/packages.txt").read_text()


def test_a_new_file_makes_the_commit_dirty(train):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for run, commands in {
        "new": (["init", "-q"], ["commit", "-qm", "empty", "--allow-empty"]),
        "clean": (["add", "mine.py"], ["commit", "-qm", "mine"]),
    }.items():
        for command in commands:
            subprocess.run(git + command, check=True)
        train(run)
        assert read_json(f"{run}/run.json")["sittings"][0]["git_dirty"] == (run == "new")


def test_a_resume_names_what_changed_and_keeps_both_versions(cli, train):
    stop = (f"+callbacks.stop._target_={StopAt.__module__}.StopAt", "+callbacks.stop.step=5")
    train("broken", *stop, status=75)
    write(GELU)
    assert "has changed since the last attempt: mine.py." in cli("resume", "broken").out
    assert "GELU" in Path("broken/code/attempt-2/mine.py").read_text()
    assert "GELU" not in Path("broken/code/mine.py").read_text()
    write(GELU, LAYOUT)
    assert "code has" not in cli("resume", "broken", "schedule.length=41batches").out
    assert not Path("broken/code/attempt-3").exists()
    write()
    assert "The code has changed since: mine.py" in cli("resume", "broken").out


def test_each_steps_loss_takes_8_bytes_and_survives_a_resume(cli, train):
    stop = (f"+callbacks.stop._target_={StopAt.__module__}.StopAt", "+callbacks.stop.step=5")
    train("whole", "schedule.log_every=1batch")
    train("broken", *stop, status=75)
    with Path("broken/losses.bin").open("ab") as file:  # as a kill after the save leaves it
        file.write(b"x" * 21)
    cli("resume", "broken")
    content = Path("broken/losses.bin").read_bytes().partition(b"\n")[2]
    assert list(struct.unpack("<40d", content)) == column("whole", "train/loss")


def test_a_report_keeps_other_code_apart_unless_it_is_pooled(cli, train):
    for run, edits in enumerate([(), (LAYOUT,), (GELU,)]):
        write(*edits)
        train(f"runs/{run}", f"seed={run}")

    def counts():
        with Path("runs/summary.csv").open() as file:
            return {row["runs"] for row in csv.DictReader(file)}

    assert "code differs in mine.py" in cli("report", "runs").out
    assert counts() == {"1", "2"}
    cli("report", "runs", "--pool-code")
    assert counts() == {"3"}


def test_diff_reads_what_differs_from_the_folders(cli, refused, train):
    train("a")
    write(LAYOUT)
    train("same")
    same = diff(cli, "a", "same", "--why", status=0)
    assert not any(
        same[key] for key in ("config", "code", "packages", "data", "first_step", "cause")
    )
    write(("lambda step: 1.0", "lambda step: 1.0 if step < 20 else 0.5"))
    train("b", "checkpoint.keep=3")
    with Path("b/packages.txt").open("a") as file:
        file.write("extra==1.2\n")
    Path("mine.py").unlink()
    found = diff(cli, "a", "b")
    assert found["config"] == {"checkpoint.keep": [2, 3]} and found["code"] == ["mine.py"]
    assert found["packages"] == {"extra": [None, "1.2"]} and found["first_step"] == 21
    assert "they part at step 21" in cli("diff", "a", "b", status=1).out
    assert "They part at step 21" in Path("diff.html").read_text()
    assert "would be replaced" in refused("diff", "a", "b", f"--out={put('own.html', 'mine')}")
    Path("a/losses.bin").unlink()  # as in an older run
    rows = [step for step in column("a", "step") if step >= 21]
    assert diff(cli, "a", "b")["first_step"] == rows[0]


EDITED_RECORD = "    def __len__", "        self.x[290:291] *= -1\n    def __len__"
# An edit or an override; the first step whose loss differs; and how the cause starts.
PLANTED = {
    "activation": (GELU, 1, "step 1: the output of 2.1 (ReLU in A, GELU in B)"),
    "initializer": (("std=0.3", "std=0.2"), 1, "the first weights of 2.2.weight"),
    "record": (EDITED_RECORD, 37, "step 37: the batch: the content of record 290"),
    "decay": ("+optimizer.weight_decay=0.1", 2, "step 1: the optimizer's update of 0.weight"),
    "rate": (("step: 1.0", "step: 1.0 - (step >= 20) / 2"), 21, "step 20: the learning rate"),
    "augmentation": (("+ 0.1", "+ 0.2"), 1, "step 1: the batch, as it is augmented"),
    "backward": (
        ("gradient / 2", "gradient / 3"),
        2,
        "step 1: the gradient from the backward pass of 2.3 (Scale)",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PLANTED)
def test_why_names_the_step_and_the_cause(cli, train, name):
    change, step, cause = PLANTED[name]
    train("a")
    write(*[change] * isinstance(change, tuple))
    train("b", *[change] * isinstance(change, str))
    put("mine.py", "raise RuntimeError('each run must use its own code')")
    found = diff(cli, "a", "b", "--why")
    assert found["first_step"] == step
    assert found["cause"].startswith(cause) and "recomputing" not in found["cause"]


def test_diff_says_when_only_the_scores_have_moved(cli, train):
    train("a")
    write(("+ 0.1", "+ 0.1 + (not place.training)"))
    train("b")
    found = diff(cli, "a", "b", "--why", status=0)
    assert found["scores"] == {"val/loss": [column(run, "val/loss")[0] for run in "ab"]}
    assert found["cause"].startswith("the validation")


@pytest.mark.parametrize(
    ("edits", "said"),
    [
        ([GELU], "At step 1, train/loss is"),
        ([("step: 1.0", "step: 1.0 - (step == 40) / 2")], "At step 40, val/loss is"),
        ([("+ 0.1", "+ 0.1 + (not place.training)")], "val/loss is"),
    ],
)
def test_replay_fails_if_anything_has_moved(cli, train, edits, said):
    train("run")
    write(*edits)
    printed = cli("replay", "run", status=1).out
    assert said in printed and "mine.py" in printed


def test_replay_sees_the_last_update_and_passes_a_refactoring(cli, train):
    train("run", "dataset.val=null")
    write(("step: 1.0", "step: 1.0 - (step == 40) / 2"))
    assert "After step 40, 0.weight is not" in cli("replay", "run", status=1).out
    write(("deep, nn.Linear(8, 3))", "*deep, nn.Linear(8, 3))"))
    before = contents("run")
    assert "All 40 loss(es) are equal, to the bit" in cli("replay", "run").out
    assert contents("run") == before


@pytest.mark.slow
def test_saved_code_repeats_a_run_on_its_two_ranks_from_the_folder_alone(train):
    train("run", "launch.nproc=2")
    Path("mine.py").unlink()
    shutil.rmtree("own")
    with Path("run/packages.txt").open("a") as file:
        file.write("extra==1.2\n")
    printed = Process(*EVENSTEP, "replay", "run", "--saved-code").finish()
    assert "on 2 ranks" in printed and "equal, to the bit" in printed
    assert "extra 1.2 is now gone" in printed


def test_code_from_elsewhere_runs_only_once_it_is_trusted(refused, train):
    train("run")
    Path("mine.py").unlink()
    forget()
    assert "--saved-code" in refused("replay", "run")
    put("run/code/mine.py", "open('ran', 'w')\n" + MINE)
    forget()
    assert "--trust" in refused("replay", "run", "--saved-code")
    assert not Path("ran").exists()
    Path("run/code/mine.py").unlink()
    assert "does not hold its code" in refused("replay", "run", "--saved-code", "--trust")


@pytest.mark.slow
def test_a_sweeps_jobs_run_the_code_of_its_start_and_it_says_when_that_is_old():
    put("helper.py", "SCALE = 1\n")
    edit = "def net():\n    import helper\n    open('helper.py', 'w').write('SCALE = 2')"
    write(("def net():", edit), ("std=0.3", "std=0.3 * helper.SCALE"))
    sweep = (*EVENSTEP, "train", "--multirun", *mine(), "checkpoint.keep=1,2", "hydra.sweep.dir=s")
    assert (
        "2 finished job(s) have older code than there is now: helper.py" in Process(*sweep).finish()
    )
    first, second = (path.parent for path in Path("s").glob("*/run.json"))
    assert summary(first)["weights_hash"] == summary(second)["weights_hash"]
    assert (second / "code/helper.py").read_text() == "SCALE = 1\n"
