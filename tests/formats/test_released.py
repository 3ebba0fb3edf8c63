"""What a release stored opens in every later one. Never write `format_1/` anew: add a folder.

It holds a run that was stopped at step 3 of 6, and the state of a `Steps` at step 3.
`expected.json` is what the unbroken ones went on to do. `sweep/` is a sweep over three seeds, of
which one finished, one was stopped at step 25 of 40 and one never started; `sweep_weights.pt` has
the weights that the unbroken sweep ended with. `conf/` is the release's own.

`format_2/` has more runs that were stopped at step 4, their data, and the unbroken ones' numbers.
"""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import torch
import yaml

from evenstep import Steps
from evenstep.config.identity import NEUTRAL
from evenstep.config.instantiate import target_of
from support.configs import config_keys
from support.files import class_folders
from support.runs import ROOT, checkpoint, column, contents, read_json, summary

STORED = Path(__file__).parent / "format_1"
EXPECTED = read_json(STORED / "expected.json")
SECOND = STORED.with_name("format_2")
ON_THE_TEST_SPLIT = "dataset.val=${dataset.test}"  # the changelog's key for what the release did


@pytest.fixture(autouse=True)
def _a_copy(_in_a_folder_of_its_own):
    shutil.copytree(STORED / "run", "run")


def test_the_run_goes_on_with_the_same_records_and_losses(cli):
    table = cli("show", "run", "--step=4").out.splitlines()[2:-1]
    assert [int(line.split()[2]) for line in table] == EXPECTED["records of step 4"]
    assert "at step 3" in cli("resume", "run").out
    assert column("run", "train/loss") == pytest.approx(EXPECTED["losses"], abs=1e-3)


@pytest.mark.parametrize(("ranks", "syncs"), [(1, None), (2, False)])
def test_batchnorm_stays_on_each_rank_in_a_run_that_had_several(cli, ranks, syncs):
    metadata = read_json("run/run.json")
    metadata["sittings"][0]["world_size"] = ranks
    Path("run/run.json").write_text(json.dumps(metadata))
    cli("resume", "run")
    assert yaml.safe_load(Path("run/config.yaml").read_text())["sync_batchnorm"] is syncs


def test_the_run_can_be_scored_reported_and_forked(cli):
    scores = json.loads(cli("eval", "run", "--json").out)
    assert scores["val/loss"] == pytest.approx(summary("run")["best"]["val/loss"], abs=1e-4)
    assert "interrupted" in cli("report", "run").out
    cli("fork", "run", "hydra.run.dir=fork")
    assert column("fork", "step") == [4, 5, 6]


def test_a_stored_target_whose_module_has_moved_still_builds(cli):
    text = (path := Path("run/config.yaml")).read_text()
    path.write_text(text.replace("evenstep.loaders.auto", "evenstep.loaders.choosing.auto"))
    assert "choosing" in path.read_text() and "at step 3" in cli("resume", "run").out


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


def assert_ends_as_the_release_did(run):
    """Up to rounding, since the release may have run on another kind of processor."""
    expected = torch.load(STORED / "sweep_weights.pt", weights_only=True)[run.name.split("_")[0]]
    ours = {part: checkpoint(run)[part] for part in ("model", "ema")}
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-4)


@pytest.fixture
def sweep():
    """Gives the command that made the stored sweep, and afterwards checks what it has done."""
    shutil.copytree(STORED / "sweep", "sweep")
    finished, stopped = sorted(Path("sweep").glob("seed-*"))
    before = contents(finished)
    if torch.cuda.is_available():
        pytest.skip("its jobs would move to the GPU")

    def check():
        jobs = sorted(Path("sweep").glob("seed-*"))
        after = contents(finished)
        del after[finished / "report.html"]  # which the sweep's page links to
        assert len(jobs) == 3 and after == before
        assert [each["step"] for each in read_json(stopped / "run.json")["sittings"]] == [0, 25]
        for job in jobs:
            assert_ends_as_the_release_did(job)

    fixed = read_json(finished / "run.json")["overrides"][1:]
    return ["train", "-m", "seed=0,1,2", *fixed, "hydra.sweep.dir=sweep", ON_THE_TEST_SPLIT], check


def test_a_stopped_run_resumes_to_the_weights_of_the_unbroken_one(cli):
    (stopped,) = STORED.glob("sweep/seed-1*")
    shutil.copytree(stopped, stopped.name)
    cli("resume", stopped.name, "launch.device=cpu")
    assert_ends_as_the_release_did(Path(stopped.name))


@pytest.mark.slow
def test_a_half_finished_sweep_trains_only_its_unfinished_jobs(cli, sweep):
    command, check = sweep
    cli(*command)
    check()


@pytest.mark.slow
def test_a_sweep_whose_command_now_means_another_split_keeps_its_old_jobs_apart(cli, sweep):
    before = [contents(job) for job in sorted(Path("sweep").glob("seed-*"))]
    cli(*sweep[0][:-1])
    assert len(list(Path("sweep").glob("seed-*"))) == 5
    assert all(path.read_bytes() == each for job in before for path, each in job.items())
    rows = csv.DictReader(Path("sweep/summary.csv").read_text().splitlines())
    assert sorted(row["runs"] for row in rows if row["metric"] == "val/accuracy") == ["1", "3"]


@pytest.mark.slow
def test_a_new_key_retrains_no_job_and_locks_out_no_run(sweep):
    """Adds a key as a developer would, and then gives it a default that is not neutral."""
    for name in ("src", "conf"):
        shutil.copytree(ROOT / name, Path("clone", name))

    def edit(name, old, new):
        path = Path("clone", name)
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new, 1))

    def evenstep(*arguments):
        variables = os.environ | {"PYTHONPATH": str(Path("clone/src").absolute())}
        command = [sys.executable, "-m", "evenstep", *arguments]
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    edit("conf/config.yaml", "\nseed:", "\nwobble: 1.5\nseed:")
    edit(
        "src/evenstep/config/settings.py",
        "    batch_size:",
        "    wobble: float = 1.5\n    batch_size:",
    )
    edit(
        "src/evenstep/config/identity.py",
        "\nDifferences =",
        '\nNEUTRAL["wobble"] = 1.5\nDifferences =',
    )
    command, check = sweep
    evenstep(*command)
    check()

    edit("conf/config.yaml", "wobble: 1.5", "wobble: 9\nmine: 3")
    assert "at step 3" in evenstep("resume", "run")
    assert "wobble: 1.5" in Path("run/config.yaml").read_text()


def test_the_releases_conf_folder_trains_to_the_same_weights(cli):
    (finished,) = STORED.glob("sweep/seed-0*")
    overrides = read_json(finished / "run.json")["overrides"]
    cli("train", "--config-path", STORED / "conf", *overrides, "launch=cpu", "hydra.run.dir=seed-0")
    assert_ends_as_the_release_did(Path("seed-0"))


def test_every_target_of_the_release_still_exists():
    for path in STORED.glob("conf/*/*.yaml"):
        for name in re.findall(r"_target_: ([\w.]+)", path.read_text()):
            assert callable(target_of({"_target_": name}, path.stem))


def test_every_key_added_since_the_release_has_a_neutral_value():
    """Add a key that this names to `NEUTRAL` in `config/identity.py`."""
    for released in STORED.glob("conf/**/*.yaml"):
        name = released.relative_to(STORED)
        if name.parent.name != "experiment":  # a recipe may change
            added = config_keys(ROOT / name) - config_keys(released)
            assert not [k for k in added if not any(fnmatchcase(k, each) for each in NEUTRAL)], name


def test_an_older_run_takes_the_key_that_confirms_its_folders_as_classes(cli, refused):
    """The release read these folders without asking, and its config has no such key."""
    class_folders("photos/images", 2, ("a", "b")), class_folders("photos/other", 2, ("a", "b"))
    photos = ("dataset=image_folder", "dataset.root=photos", "augment.size=8", "debug=smoke")
    confirmed = [f"+dataset.{split}.top_level_classes=true" for split in ("train", "val", "test")]
    cli("train", "--config-path", STORED / "conf", *photos, *confirmed, "hydra.run.dir=old")
    config = Path("old/config.yaml")
    config.write_text(config.read_text().replace("    top_level_classes: true\n", ""))
    longer = ("resume", "old", "schedule.length=5batches")
    assert "dataset.top_level_classes=true" in refused(*longer)
    assert "at step 4" in cli(*longer, "dataset.top_level_classes=true").out


def test_a_run_with_checkpoints_of_format_2_ends_as_the_unbroken_one(cli):
    """It has two optimizers, an EMA, plateau's scores, and a layer that is still frozen."""
    shutil.copytree(SECOND / "run", "second")
    assert "at step 5" in cli("resume", "second").out
    ours = {part: checkpoint("second")[part] for part in ("model", "ema")}
    torch.testing.assert_close(ours, torch.load(SECOND / "weights.pt"), rtol=1e-3, atol=1e-4)


@pytest.fixture
def second_release():
    shutil.copytree(SECOND, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("run"))


@pytest.mark.parametrize("name", ["held_out", "table"])
def test_a_run_keeps_the_split_the_reading_and_the_rates_that_it_had(cli, second_release, name):
    """`held_out` ignored the data's own validation split.

    `table` packs a CSV in cp1252 with semicolons and a split column, and decays under a ramp.
    """
    if name == "table":
        pytest.importorskip("transformers")
    assert "at step 4" in cli("resume", name).out
    for metric, expected in read_json("expected.json")[name].items():
        assert column(name, metric) == pytest.approx(expected, abs=1e-4)
    cli("fork", name, "schedule.length=12batches")


def test_a_run_that_trained_another_model_is_not_resumed_but_exports_and_forks(
    cli, refused, second_release
):
    pytest.importorskip("transformers")
    assert "ignored the model's sliding window" in refused("resume", "window")
    cli("export", "window", "--format=huggingface", "--out=out")
    cli("fork", "window", "hydra.run.dir=fork")
    assert summary("fork")["step"] == 8
