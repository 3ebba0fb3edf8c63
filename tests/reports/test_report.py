import csv
import shutil
import statistics
from pathlib import Path

import pytest

from evenstep.config.request import quoted
from support.files import class_folders
from support.runs import summary
from toys.running import TOY

HOSTILE = "=</script><script>alert(\"x\")</script><img src=x onerror='alert(1)'>"


@pytest.fixture
def open_page():
    """Opens a file in a real browser, and afterwards makes sure that it kept quiet."""
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium")
    with api.sync_playwright() as playwright:
        page, trouble = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda r: r.url.endswith("report.html") or trouble.append(r.url))
        yield lambda path: page.goto(Path(path).absolute().as_uri()) and page
        assert not trouble


def test_the_table_gives_the_mean_and_spread_over_seeds_even_while_a_run_is_writing(cli):
    for seed in range(3):
        cli("train", *TOY, f"seed={seed}", "best.metric=val/loss", f"hydra.run.dir=all/{seed}")
    with Path("all/2/metrics.jsonl").open("a") as file:
        file.write('{"step": 13, "val/lo')
    bests = [summary(f"all/{seed}")["best"]["val/loss"] for seed in range(3)]
    lines = cli("report", "all").out.splitlines()
    assert lines[0].split()[:2] == ["seed", "status"]
    assert lines[7].split()[:3] == [
        "3",
        f"{statistics.mean(bests):.4f}",
        f"{statistics.stdev(bests):.4f}",
    ]


def test_curves_line_up_by_records_and_switch_to_steps(cli, open_page):
    for size in (8, 16):
        cli(
            "train",
            *TOY,
            f"batch_size={size}",
            "schedule.length=96records",
            f"hydra.run.dir=all/{size}",
        )
    cli("report", "all")
    page = open_page("all/report.html")
    curves = page.locator('figure[data-metric="train/loss"] path')

    def ends():
        return [
            float(each.get_attribute("d").split("L")[-1].split(",")[0]) for each in curves.all()
        ]

    for axis in ("records", "epochs"):
        page.get_by_role("button", name=axis).click()
        assert ends()[0] == ends()[1]
    page.get_by_role("button", name="steps").click()
    assert ends()[0] > ends()[1] + 100
    page.get_by_role("button", name="wall time").click()
    page.get_by_label("batch_size=8").uncheck()
    assert curves.count() == 1


def test_users_text_stays_text_in_the_page_and_the_csv(cli, open_page):
    class_folders("photos", classes=['<script>"', "=b"])
    photos = ("dataset=image_folder", "dataset.root=photos", "augment.size=16", "debug=smoke")
    for number, name in enumerate(["plain", HOSTILE]):
        own = f"+model.name={quoted(name)}", f"hydra.run.dir=all/=<b>{number}"
        cli("train", *photos, "model._target_=reports.test_report.named", *own)
    cli("report", "all")
    with Path("all/report.csv").open() as file:
        row = next(csv.DictReader(file))
    assert (row["model.name"], row["folder"]) == (f"'{HOSTILE}", "'=<b>1")
    assert HOSTILE in open_page("all/report.html").locator("td").all_text_contents()

    page = open_page("all/=<b>1/report.html")
    assert page.locator("h1").text_content() == "=<b>1"
    assert "<script>alert" in page.locator("pre").last.text_content()
    assert page.locator("img").evaluate("image => image.naturalWidth") > 100
    assert page.locator('figure[data-metric="perf/data_wait"] path').count() == 1


def named(name, **options):
    from evenstep_lab.models import SmallCNN

    return SmallCNN(**options)
