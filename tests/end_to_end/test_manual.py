"""Runs the README's and the manual's commands and examples. A long run is stopped early."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support.files import class_folders, put
from support.runs import ROOT
from toys.running import TORCHRUN, Process

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
WITH_EXAMPLES = [page for page in PAGES if page.stem not in ("tutorial", "api", "commands")]
# A block that opens with such a comment needs the network, a cluster, large data or minutes.
CANNOT_RUN = ("# on a cluster", "# downloads", "# needs", "# takes", "# the tutorial runs")


TIME_LIMIT = "launch.time_limit=2seconds"


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def shortened(words, number):
    command = words[0]
    if command in ("train", "resume", "fork"):
        if any(word.startswith("skip_steps=") for word in words):
            return words
        if not any(word.startswith("schedule.length=") for word in words):
            words.append(f"schedule.length={2 * number}batches")  # longer than the run before
        elif not {"schedule.length=20batches", "schedule.length=60batches"} & {*words}:
            words.append(TIME_LIMIT)
    if command in ("train", "plan", "show", "check", "profile"):
        words.append("--config-dir=conf")
    return words + ["--seconds=1"] * (command == "profile")


@pytest.mark.parametrize(
    "page", [page for page in WITH_EXAMPLES if blocks(page)], ids=lambda page: page.name
)
@pytest.mark.slow
def test_every_command_and_example_runs(cli, monkeypatch, page):
    if "optuna" in page.read_text() and page.name == "sweeps.md":
        pytest.importorskip("optuna")
    photos = sorted(class_folders("photos").glob("*/*.jpg"))
    put("labels.csv", "path,label\n" + "".join(f"{path},{path.parent.name}\n" for path in photos))
    put("determined.yaml", "records_per_epoch: 100\nsearcher: {max_length: {epochs: 2}}\n")
    Path("conf/experiment").mkdir(parents=True)
    number = 0
    for language, code in blocks(page):
        if named := re.match(r"(?:# @package _global_\n)?# (\S+\.(?:py|yaml))\n", code):
            put(named[1], code)
        elif language == "python":
            exec(code, {})
        elif language == "sh" and not code.startswith(CANNOT_RUN):
            for line in code.splitlines():
                line, _, target = line.partition(" > ")
                program, *words = shlex.split(line, comments=True) or [""]
                number += 1
                if program == "torchrun":
                    Process(*TORCHRUN, *words, "debug=smoke").finish()
                elif program == "evenstep":
                    words = shortened(words, number)
                    for path in Path().glob("*.py"):  # a new process would import them anew
                        sys.modules.pop(path.stem, None)
                    status = (0, 75) if TIME_LIMIT in words else int(line.endswith("# exits 1"))
                    printed = cli(*words, status=status).out
                    put(target or "printed.txt", printed)


def comparable(output, hashes):
    """Its text without timings, and its scores, whose last digits follow the processor."""
    timed = ("step ", "Training waited")  # these lines come by the clock, unless they have scores
    lines = [line for line in output.splitlines() if "|" in line or not line.startswith(timed)]
    text = re.sub(r"[\d,.]+ records/s(, ETA [\d:]+)?", "", "\n".join(lines))
    text = re.sub(r"\b[0-9a-f]{16}\b", lambda h: f"#{hashes.setdefault(h[0], len(hashes))}", text)
    score = r"-?\d\.\d{4}\b"
    return re.sub(score, "SCORE", text).split(), list(map(float, re.findall(score, text)))


@pytest.mark.slow
def test_the_tutorial_prints_what_its_page_shows():
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    shown_hashes, printed_hashes = {}, {}  # numbered as they come, so equal ones must be equal
    for language, code in blocks(TUTORIAL):
        if language != "console":
            put(code.splitlines()[0].removeprefix("# "), code)
            continue
        for command, _, output in (part.partition("\n") for part in code.split("$ ")[1:]):
            done = subprocess.run(
                ["bash", "-c", command], env=variables, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stderr
            words, scores = comparable(output, shown_hashes)
            assert comparable(done.stdout, printed_hashes) == (
                words,
                pytest.approx(scores, abs=0.1),
            )
    assert len(printed_hashes) == 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_path_leads_somewhere(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings]
    for path in re.findall(r"`((?:conf|src|scripts|tests|examples)/[\w/.]*)`", text):
        assert (ROOT / path).exists() or path in ("conf/local/default.yaml", "src/my_project/")
