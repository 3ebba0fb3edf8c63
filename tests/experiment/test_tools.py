"""show, check, eval and profile."""

import csv
import json
import shutil
import time
from pathlib import Path

from PIL import Image

from support.files import class_folders, put
from support.runs import summary
from toys.data import Points
from toys.running import TOY, records

PHOTOS = ("dataset=image_folder", "dataset.root=photos", "augment.size=16", "batch_size=6")


def test_show_lists_the_records_that_the_step_trains_on(cli):
    cli("train", *TOY, "sampler=balanced", "task.seen=seen", "hydra.run.dir=run")
    for arguments in (["run"], [*TOY, "sampler=balanced", "launch.nproc=3"]):
        table = cli("show", *arguments, "--step", 7).out.splitlines()[2:10]
        assert [int(line.split()[2]) for line in table] == records("seen")[6]


def test_show_draws_the_images_in_their_own_colours(cli, refused):
    class_folders("photos", classes=["red"])
    assert "photos/red/" in cli("show", *PHOTOS, "--step", 2).out
    red, green, blue = Image.open("step-2.png").getpixel((60, 60))
    assert red > 115 and max(green, blue) < 140
    assert "steps 1 to 10" in refused("show", *PHOTOS, "--step", 11)


def test_check_counts_classes_and_names_unreadable_and_leaked_files(cli):
    class_folders("photos/train", 3)
    class_folders("photos/val", 1, ("cat", "dog"), seed=1)
    assert "No problems" in cli("check", *PHOTOS).out
    put("photos/train/cat/0.jpg", b"")
    shutil.copy("photos/train/eel/1.jpg", "photos/val/dog/copy.jpg")
    lines = cli("check", *PHOTOS, status=1).out.splitlines()
    assert [line.split() for line in lines[1:4]] == [
        ["cat", "3", "1"],
        ["dog", "3", "2"],
        ["eel", "3", "0"],
    ]
    assert "cat/0.jpg cannot be read: it is empty" in lines[-3]
    assert "eel/1.jpg" in lines[-2] and "dog/copy.jpg" in lines[-2]


def test_eval_gives_the_logged_score_and_predictions_from_anywhere_after_a_move(
    cli, refused, monkeypatch
):
    classes = ("=1+1", '<b>"x"', "plain")
    class_folders("photos/train", 4, classes)
    class_folders("photos/val", 2, classes, seed=1)
    cli("train", *PHOTOS, "schedule.length=3epochs", "ema_decay=0.5", "hydra.run.dir=run")
    Path("elsewhere").mkdir()
    shutil.move("run", "elsewhere/moved")
    monkeypatch.chdir("elsewhere")

    scores = json.loads(cli("eval", "moved", "--json", "--predictions", "out.csv").out)
    best = summary("moved")["best"]
    assert all(scores[name] == best[name] for name in ("step", "val/loss", "val/ema/loss"))
    with Path("out.csv").open() as file:
        table = list(csv.DictReader(file))
    assert sum(row["label"] == row["prediction"] for row in table) / 6 == best["val/accuracy"]
    assert {row["label_name"] for row in table} == {"'=1+1", '<b>"x"', "plain"}

    assert "no test split" in refused("eval", "moved", "--split", "test")
    shutil.move("../photos", "here")
    shutil.move("here/val", "here/test")
    tested = json.loads(cli("eval", "moved", "dataset.root=here", "--split=test", "--json").out)
    assert tested["test/loss"] == best["val/loss"]


class Slow(Points):
    def __getitem__(self, record):
        time.sleep(0.01)
        return super().__getitem__(record)


def test_profile_tells_a_starved_run_from_a_busy_one(cli):
    """Both wait rather than work, by a factor of 40 or more, so a busy machine changes nothing."""
    common = ("profile", *TOY, "--seconds=2", "--json", "loader.workers=0")
    starved = json.loads(cli(*common, "dataset.train._target_=experiment.test_tools.Slow").out)
    assert starved["verdict"] == "input-bound" and "loader.workers=0" not in starved["best"]
    assert json.loads(cli(*common, "task.pause=0.1").out)["verdict"] == "compute-bound"
