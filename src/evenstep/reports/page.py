"""`report.html`: one page that needs no network. Its script puts all data in as text."""

import base64
import itertools
import json
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from evenstep.errors import UserError
from evenstep.reports.comparison import Comparison, Table
from evenstep.reports.ladder import compute_plot
from evenstep.reports.results import Result
from evenstep.reports.summary import Summary
from evenstep.secret_values import written_secrets
from evenstep.spreadsheets import read_csv
from evenstep.storage import write_text
from evenstep.tracking.media import Kind, find_media
from evenstep.tracking.run_folder import RunFolder

PAGE = "report.html"
_VERSION = b'<meta name="generator" content="evenstep report 4">'
_MOST_MEDIA_STEPS, _MEDIA_BYTES = 24, 16 * 2**20  # for one name, and for all
_MOST_CHARACTERS, _MOST_ROWS = 20_000, 200


def write_run_page(folder: RunFolder) -> None:
    write_page(Comparison(folder.path, [Result.read(folder)], None))


def refresh_run_page(result: Result) -> None:
    """For a run that was killed, is still going, or has an older release's page."""
    folder, page = result.folder, result.folder.path / PAGE
    with suppress(OSError, UserError):  # someone else's run, perhaps
        if page.exists():
            with page.open("rb") as file:
                is_current = _VERSION in file.read(500)
            newer = (p for p in (folder.metrics, folder.path / "summary.json") if p.exists())
            if is_current and all(p.stat().st_mtime <= page.stat().st_mtime for p in newer):
                return
        write_page(Comparison(folder.path, [result], None))


def write_page(comparison: Comparison, metric: str | None = None) -> Path:
    """`metric` is the one that the tables open with."""
    write_text(path := comparison.folder / PAGE, page_text(page_data(comparison, metric)))
    return path


def page_data(comparison: Comparison, metric: str | None = None) -> dict[str, Any]:
    first, choices = comparison.results[0], [None, *comparison.metrics]
    is_one = first.folder.path == comparison.folder
    setting_of = {run: n for n, group in enumerate(comparison.settings) for run in group}
    return {
        "title": comparison.folder.name,
        "metric": comparison.metric,
        "chosen": choices.index(metric),
        "views": [_view(comparison, each) for each in choices],
        "failures": comparison.failures(),
        "notes": comparison.notes(),
        "settings": [comparison.label(group[0], False) for group in comparison.settings],
        "runs": [
            {
                "label": comparison.label(each),
                "setting": setting_of[each],
                "failed": each.status == "failed",
                "page": f"./{quote(os.fsencode(comparison.path_of(each)))}/{PAGE}",
                "curves": {name: curve.drawn() for name, curve in each.curves.items()},
                "marks": [[s.name, s.step, f"A spike at {s}"] for s in each.spikes],
            }
            for each in comparison.results
        ],
        "details": _details(first) if is_one else None,
    }


def page_text(data: dict[str, Any], script: str = "page") -> str:
    here = Path(__file__).parent
    page = (here / "page.html").read_text(encoding="utf-8")
    scripts = (here / f"{name}.js" for name in ("elements", "chart", script))
    page = page.replace("/* scripts */", "\n".join(p.read_text(encoding="utf-8") for p in scripts))
    # With no `<` in it, nothing in the data can end its element.
    text = json.dumps(data, separators=(",", ":")).replace("<", r"\u003c")
    return page.replace("/* data */", text)


def _view(comparison: Comparison, metric: str | None) -> dict[str, Any]:
    def for_json(table: Table) -> Table:
        return table[0], [[_without_nan(cell) for cell in row] for row in table[1]]

    name, summary = metric or comparison.metric, Summary(comparison, metric)
    return {
        "metric": metric,
        "mode": comparison.mode(name),
        "direction": f"{name}: {comparison.direction(name)}",
        "summary": for_json(summary.shown()),
        "marks": [standing.mark for standing in summary.standings],
        "verdict": summary.verdict(),
        "plot": compute_plot(summary),
        "runs": for_json(comparison.shown_runs(metric)),
    }


def _without_nan(cell: Any) -> Any:
    return "NaN" if isinstance(cell, float) and not math.isfinite(cell) else cell


def _details(result: Result) -> dict[str, Any]:
    folder = result.folder
    picture = folder.picture.read_bytes() if folder.picture.exists() else b""
    in_sweep = result.sweep is not None and Path(result.sweep).name == folder.path.parent.name
    return {
        "up": int(in_sweep),  # how many folders up the page of its sweep is
        "error": result.summary.get("error"),
        "plan": folder.read("plan").get("text", ""),
        "config": _config_text(folder) if folder.config.exists() else "",
        "picture": base64.b64encode(picture).decode(),
        "media": _media(folder.media),
    }


def _config_text(folder: RunFolder) -> str:
    """An older run's config may spell out a secret."""
    text = folder.config.read_text(encoding="utf-8")
    with suppress(UserError):
        for _, secret in written_secrets(folder.read_config()):
            text = text.replace(secret, "***")
    return text


def _media(folder: Path) -> list[dict[str, Any]]:
    """For each name, its content at some steps from the first to the last."""
    found: dict[tuple[str, Kind], list[tuple[int, Path]]] = {}
    for kind, name, step, path in find_media(folder):
        found.setdefault((name, kind), []).append((step, path))
    media = []
    for (name, kind), files in sorted(found.items()):
        fitting = _MEDIA_BYTES // len(found) // max(files[-1][1].stat().st_size, 1)
        count = max(1, min(len(files), _MOST_MEDIA_STEPS, fitting))
        picks = [files[-1 - n * (len(files) - 1) // max(count - 1, 1)] for n in range(count)]
        steps = [[step, _content(kind, path)] for step, path in reversed(picks)]
        media.append({"name": name, "kind": kind, "steps": steps, "logged": len(files)})
    return media


def _content(kind: str, path: Path) -> Any:
    if kind == "image":
        return base64.b64encode(path.read_bytes()).decode()
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        if kind == "text":
            return file.read(_MOST_CHARACTERS)
        rows = itertools.islice(read_csv(file), _MOST_ROWS)
        return [[cell[:_MOST_CHARACTERS] for cell in row] for row in rows]
