import csv
import json
import shutil
import statistics
import tracemalloc
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from scipy import stats

from evenstep.config.request import quoted
from evenstep.reports.intervals import mean_interval, standings
from evenstep.reports.page import write_run_page
from evenstep.tracking.run_folder import RunFolder
from support.files import class_folders, encoded, photo, put
from support.runs import summary
from toys.own import own
from toys.running import TOY

HOSTILE = "=</script><script>alert(\"x\")</script><img src=x onerror='alert(1)'>"


@pytest.fixture
def open_page():
    """Opens a file in a real browser, and afterwards makes sure that it kept quiet."""
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page, trouble = browser.new_page(has_touch=True), []
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda r: "/report.html" in r.url or trouble.append(r.url))
        yield lambda path: page.goto(Path(path).absolute().as_uri()) and page
        assert not trouble


def test_the_table_gives_the_mean_and_spread_over_seeds_even_while_a_run_is_writing(cli):
    for seed in range(3):
        cli("train", *TOY, f"seed={seed}", "best.metric=val/loss", f"hydra.run.dir=all/{seed}")
    with Path("all/2/metrics.jsonl").open("a") as file:
        file.write('{"step": 13, "val/lo')
    bests = [summary(f"all/{seed}")["best"]["val/loss"] for seed in range(3)]
    lines = cli("report", "all").out.splitlines()
    assert lines[4].split()[:3] == ["run", "best", "val/loss"]
    mean, spread = statistics.mean(bests), statistics.stdev(bests)
    margin = 4.302653 * spread / 3**0.5  # Student's t for 2 degrees of freedom
    assert lines[2].split()[:4] == ["all", f"{mean:.4f}", f"{margin:.4f}", "3"]


@pytest.mark.slow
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
    curves = page.locator('figure[data-metric="train/loss"] .curve')

    def ends():
        return [
            float(each.get_attribute("d").split("L")[-1].split(",")[0]) for each in curves.all()
        ]

    assert not page.get_by_role("button", name="tokens").count()
    for axis in ("records", "epochs", "FLOPs"):
        page.get_by_role("button", name=axis, exact=True).click()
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
    assert page.locator('figure[data-metric="perf/data_wait"] .curve').count() == 1


def named(name, **options):
    from evenstep_lab.models import SmallCNN

    return SmallCNN(**options)


def stored(folder, values, metric="val/loss", status="finished", more=None, **config):
    """A run's folder with these scores at steps 1, 2 and so on."""
    rows = [
        {"step": n, "records": 8 * n, "epoch": n, "perf/seconds": n, metric: value}
        for n, value in enumerate(values, 1)
    ]
    rows[-1] |= more or {}
    best = {"metric": metric, "mode": "min" if "loss" in metric else "max"}
    if scored := [row for row in rows if row[metric] is not None]:
        best |= {"min": min, "max": max}[best["mode"]](scored, key=lambda row: row[metric])
    put(f"{folder}/metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    put(f"{folder}/summary.json", json.dumps({"format": 1, "status": status, "best": best}))
    put(f"{folder}/run.json", json.dumps({"format": 1, "links": {}, "overrides": []}))
    put(f"{folder}/config.yaml", yaml.safe_dump({"seed": 0} | config))


def two_settings():
    for seed in range(3):
        for rate, end in ((0.1, 0.5), (0.01, 0.2)):
            scores, test = [2.0, 1.0, end + seed / 10], {"test/loss": end + seed, "val/top": seed}
            stored(f"all/{rate}-{seed}", scores, more=test, seed=seed, rate=rate)


def read_csv(path):
    with Path(path).open() as file:
        return list(csv.DictReader(file))


def cells(page, heading, within="#summary"):
    at = page.locator(f"{within} th").all_text_contents().index(heading)
    return page.locator(f"{within} td:nth-child({at + 1})").all_text_contents()


def test_settings_come_from_the_saved_configs_and_not_from_what_was_typed(cli):
    cli("train", *own(), "hydra.run.dir=all/a")
    cli("train", *own(), "seed=1", "optimizer.lr=0.1", "loader.workers=1", "hydra.run.dir=all/b")
    edited = own(optimizer={"_target_": "torch.optim.SGD", "lr": 0.3, "momentum": 0.9})
    cli("train", *edited, "hydra.run.dir=all/deep/down/here/c")
    cli("fork", "all/deep/down/here/c", "schedule.length=3epochs", "hydra.run.dir=all/d")
    cli("report", "all")
    rows = [row for row in read_csv("all/summary.csv") if row["metric"] == "train/loss"]
    assert [list(row.values())[:4] for row in rows] == [
        ["2epochs", "0.1", "false", "2"],
        ["2epochs", "0.3", "false", "1"],
        ["3epochs", "0.3", "true", "1"],
    ]
    assert list(rows[0])[:4] == ["schedule.length", "optimizer.lr", "forked", "runs"]


def test_how_a_run_was_carried_out_shows_where_nothing_else_differs(cli):
    for workers in (0, 1):
        stored(f"all/{workers}", [1.0], loader={"workers": workers})
    cli("report", "all")
    assert [row["loader.workers"] for row in read_csv("all/report.csv")] == ["0", "1"]


def test_the_summary_sorts_marks_the_best_and_takes_any_metric(cli, open_page):
    two_settings()
    assert "val/top (no direction is known)" in cli("report", "all", "--metric=val/top").out
    cli("report", "all")
    page = open_page("all/report.html")
    assert cells(page, "best: mean") == ["0.3000", "0.6000"]
    assert cells(page, "best: std") == ["0.1000"] * 2
    assert cells(page, "test: mean") == ["1.2000", "1.5000"]
    for _ in range(2):
        page.get_by_role("button", name="best: mean").click()
    assert (cells(page, "rate"), cells(page, "mark")) == (["0.1", "0.01"], ["", "best"])
    page.get_by_label("Metric", exact=True).select_option(label="val/top")
    assert cells(page, "last: mean") == ["1", "1"]


def test_each_run_shows_its_own_metric_and_a_last_nan_as_nan(cli, open_page):
    stored("all/a", [2.0, 1.0, None], task="a")
    stored("all/b", [0.5, 0.75], "val/accuracy", task="b")
    assert "NaN" in cli("report", "all").out
    page = open_page("all/report.html")
    assert cells(page, "metric", "#runs") == ["val/loss", "val/accuracy"]
    assert cells(page, "best", "#runs") == ["1", "0.7500"]
    assert cells(page, "last", "#runs") == cells(page, "last: mean") == ["NaN", "0.7500"]


def test_runs_link_to_their_pages_and_back_where_boxes_and_curves_agree(cli, open_page):
    two_settings()
    stored("all/some #1/where", [3.0], status="failed", rate=9)
    for step in (1, 2):
        put(f"all/some #1/where/media/view/{step}.png", encoded(photo(step, (step, 4)), "PNG"))
    cli("report", "all")
    page = open_page("all/report.html")
    curves = page.locator('figure[data-metric="val/loss"] .curve')
    page.get_by_role("button", name="none").click()
    assert curves.count() == 0
    page.get_by_role("button", name="all", exact=True).click()
    assert len({each.get_attribute("stroke") for each in curves.all()}) == curves.count() == 3
    page.get_by_role("button", name="only this").nth(1).click()
    page.get_by_role("link", name="some #1/where").click()
    assert "failed" in page.locator("#runs").text_content()
    page.get_by_label("step of view").fill("0")
    assert "step 1" in page.locator(".media").text_content()
    assert (
        page.locator(".media img").evaluate(
            "image => image.decode().then(() => image.naturalWidth)"
        )
        == 1
    )
    page.go_back()
    assert [box.is_checked() for box in page.get_by_role("checkbox").all()] == [False, True, False]
    assert curves.count() == 1
    page.get_by_role("link", name="some #1/where").click()
    page.get_by_role("link", name="All runs").click()
    assert page.locator("h1").text_content() == "all"


def test_a_curve_is_read_by_keys_and_touch_and_saved_as_svg(cli, open_page):
    two_settings()
    stored("all/long", [1.23456] * 4000, "val/long_loss", rate=1)
    cli("report", "all")
    page = open_page("all/report.html")
    figure = page.locator('figure[data-metric="val/loss"]')
    assert figure.locator(".band").count() == 2
    figure.locator("svg").press("End")
    said = figure.locator("figcaption").text_content()
    assert said == "0.3 at 24 records, the mean of 3 runs, with std 0.1: rate=0.01"
    figure.locator("svg").press("ArrowDown")
    assert figure.locator("figcaption").text_content().startswith("0.6 at 24")
    assert figure.locator(".marker").is_visible()
    long = page.locator('figure[data-metric="val/long_loss"]')
    long.locator("svg").tap()
    said = long.locator("figcaption").text_content()
    assert said.startswith("1.23456 at") and "averaged over 4 rows" in said
    with page.expect_download() as download:
        figure.get_by_role("button", name="Save SVG").click()
    texts = {each.text for each in ElementTree.parse(download.value.path()).iter()}
    assert {"rate=0.1", "rate=0.01", "records", "val/loss"} <= texts


def test_a_control_character_in_a_name_leaves_the_saved_svg_readable(cli, open_page):
    for name in "ab":
        stored(f"all/{name}", [2.0, 1.0], rate=f"{name}\x1b")
    cli("report", "all")
    page = open_page("all/report.html")
    with page.expect_download() as download:
        page.locator('figure[data-metric="val/loss"]').get_by_role(
            "button", name="Save SVG"
        ).click()
    assert "val/loss" in {each.text for each in ElementTree.parse(download.value.path()).iter()}


def test_a_diverged_run_flattens_no_other_and_the_log_scale_shows_it(cli, open_page):
    stored("all/a", [100.0, 10.0, 1.0], rate=1)
    stored("all/b", [100.0, 1e6, 1e12], rate=2)
    cli("report", "all")
    page = open_page("all/report.html")

    def heights():
        points = page.locator(".curve").first.get_attribute("d").split("L")
        return [float(each.split(",")[1]) for each in points]

    assert heights()[2] - heights()[0] > 150 and page.get_by_text("leave the chart").count() == 1
    page.get_by_role("button", name="log scale").click()
    high, middle, low = heights()
    assert middle - high == pytest.approx(low - middle, abs=0.2) and low - high < 40


def test_the_memory_for_a_page_does_not_grow_with_the_metrics():
    peaks = []
    for rows in (4000, 32_000):
        stored(f"run{rows}", [1 / n for n in range(1, rows + 1)])
        tracemalloc.start()
        write_run_page(RunFolder(Path(f"run{rows}")))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_settings_that_seeds_cannot_tell_apart_are_tied(cli):
    scores = {"a": [0.444, 0.470, 0.496], "b_&": [0.452, 0.460, 0.468], "c": [0.10, 0.11, 0.12]}
    for name, values in scores.items():
        for seed, value in enumerate(values):
            stored(f"all/{name}{seed}", [value], "val/accuracy", seed=seed, name=name)
    shutil.copytree("all/a0", "all/a0 again")
    assert "2 settings are tied" in cli("report", "all").out
    rows = read_csv("all/summary.csv")
    assert [(row["runs"], row["mark"]) for row in rows] == [("3", "tied"), ("3", "tied"), ("3", "")]
    lines = Path("all/summary.tex").read_text().splitlines()
    body = lines[lines.index(r"\midrule") + 1 : lines.index(r"\bottomrule")]
    assert body[1].startswith(r"b\_\& & 3 & $\mathbf{0.460} \pm 0.020$ & $-0.010 \pm ")
    assert body[2].startswith(r"c & 3 & $0.110 \pm 0.025$ & $-0.360 \pm ")


def test_one_seed_makes_no_setting_the_best(cli):
    for rate in (1, 2):
        stored(f"all/{rate}", [float(rate)], rate=rate)
    assert "no setting is called best" in cli("report", "all").out
    assert [row["mark"] for row in read_csv("all/summary.csv")] == ["leads", ""]


def test_the_intervals_are_those_of_scipy():
    draws = np.random.default_rng(0)
    scores = [draws.normal(mean, 1 + mean / 9, 4).tolist() for mean in (0, 3, 9)]
    assert mean_interval(scores[0]) == pytest.approx(
        stats.ttest_1samp(scores[0], 0).confidence_interval()
    )
    welch = stats.ttest_ind(scores[0], scores[2], equal_var=False).confidence_interval()
    assert standings(scores[::2], "max")[0].interval == pytest.approx(welch)
    pytest.importorskip("scipy", "1.16")
    howell = stats.tukey_hsd(*scores, equal_var=False).confidence_interval()
    expected = howell.low[0, 2], howell.high[0, 2]
    assert standings(scores, "max")[0].interval == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("settings", [2, pytest.param(8, marks=pytest.mark.slow)])
def test_with_no_true_difference_a_winner_is_rare(settings):
    sweeps = np.random.default_rng(settings).normal(size=(1000, settings, 3)).tolist()
    wins = sum(any(own.mark == "best" for own in standings(sweep, "max")) for sweep in sweeps)
    assert wins <= 55


@pytest.mark.slow
def test_names_and_scores_stay_in_view_and_the_controls_keep_the_rest_as_it_is(cli, open_page):
    for seed in range(2):
        for run in "ab":
            keys = {f"a_key_with_a_long_name_{n}": f"{run} value" for n in range(20)}
            more = {"loader": {"workers": seed}, "seed": seed}
            stored(f"all/{run}{seed}", [2.0, 1.0 + seed], **keys, **more)
    assert "without a column: loader.workers" in cli("report", "all").out
    page = open_page("all/report.html")
    assert page.get_by_text("without a column: loader.workers").count() == 1
    for table, score in (("#summary", "best: mean"), ("#runs", "best val/loss")):
        box = page.locator(table).get_by_role("button", name=score).bounding_box()
        assert box["x"] + box["width"] < 600
    assert page.locator("#runs tr:nth-child(2) td:first-child a").text_content() == "a0"

    page.locator("#runs").get_by_role("button", name="name_19").click()
    assert page.locator("#runs .wide").evaluate("table => table.scrollLeft") > 1000
    with page.expect_download() as download:
        page.get_by_role("button", name="Save SVG").click()
    svg = ElementTree.parse(download.value.path())
    texts = [each.text for each in svg.iter() if each.text]
    assert svg.getroot().get("width") == "400" and max(map(len, texts)) < 60
    assert "one standard deviation" in " ".join(texts)

    page.get_by_role("button", name="single seeds").click()
    assert (page.locator(".curve").count(), page.locator(".band").count()) == (4, 0)
    page.get_by_role("checkbox").first.uncheck()
    page.locator("#summary td").nth(1).hover()
    assert (page.locator(".curve").count(), page.locator(".dimmed").count()) == (2, 0)


@pytest.mark.slow
def test_a_ladder_is_drawn_as_its_final_scores_against_compute(cli, open_page):
    for steps in (2, 20, 200):
        length = f"schedule.length={steps}batches", "best.metric=val/loss"
        cli("train", *TOY, *length, "schedule.validate_every=never", f"hydra.run.dir=all/{steps}")
    cli("report", "all")
    figure = open_page("all/report.html").locator("figure[data-plot]")
    dots = figure.locator("circle:not(.marker)").all()
    left, middle, right = (float(dot.get_attribute("cx")) for dot in dots)
    assert middle - left == pytest.approx(right - middle)
    figure.locator("> svg").press("End")
    score, _, flops = figure.locator("figcaption").text_content().split()[:3]
    last = summary("all/200")["last"]
    assert [float(score), float(flops)] == pytest.approx([last["val/loss"], last["flops"]])
