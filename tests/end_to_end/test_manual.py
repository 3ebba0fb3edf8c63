"""Runs the README's and the manual's commands and examples. A long run is stopped early."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from support.files import class_folders, put
from support.runs import ROOT
from toys.running import TORCHRUN, Process

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# A block that opens with such a comment needs the network, a cluster or large data.
CANNOT_RUN = ("# on a cluster", "# downloads", "# needs")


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
    "page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name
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
