"""`evenstep diff`."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from evenstep.commands.command import RUN, Command, switch


def diff(options: argparse.Namespace, _arguments: list[str]) -> int:
    from evenstep.config.saved import SavedRun
    from evenstep.reports.diff_page import write_diff_page
    from evenstep.reports.tables import printable
    from evenstep.tools.diff import compare_runs, diff_text
    from evenstep.tools.why import find_cause

    a, b = SavedRun.open(options.a), SavedRun.open(options.b)
    found = compare_runs(a, b)
    text, content = diff_text(found, a, b), asdict(found)
    if not options.json:
        print(text, flush=True)
    if options.why:
        content["cause"] = find_cause(a, b, found, options.trust)
        text += "\n" + (line := f"cause     {printable(content['cause'] or 'none')}")
        if not options.json:
            print(line)
    if options.json:
        print(json.dumps(content))
    if options.out or not (options.json or found.has_same_weights):
        page = Path(options.out or "diff.html")
        write_diff_page([a.folder, b.folder], found.first_step, text, page.absolute())
        if not options.json:
            print(f"The curves are in {page}")
    return 0 if found.has_same_weights else 1


COMMAND = Command(
    diff,
    "A B [--why]",
    "Say how two runs differ, and at which step they part.",
    {
        "a": RUN | {"metavar": "A"},
        "b": RUN | {"metavar": "B"},
        "--why": switch("recompute both, and name the first thing that differs"),
        "--json": switch("print it as JSON"),
        "--out": {"metavar": "HTML", "help": "the page of curves (diff.html, unless --json)"},
        "--trust": switch("let --why run the code of a run from elsewhere"),
    },
)
