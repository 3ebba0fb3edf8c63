"""`report.html`: one page that needs no network. Its script puts all data in as text."""

import base64
import csv
import json
import statistics
from pathlib import Path
from typing import Any

from evenstep.reports.comparison import Comparison, Result
from evenstep.storage import write_text
from evenstep.tracking.media import Kind, find_media

_AXES = ("records", "step", "epoch", "perf/seconds")
_MOST_POINTS = 1000  # of one curve; beyond that, neighbours are averaged
_MOST_MEDIA_STEPS, _MEDIA_BYTES = 24, 16 * 2**20  # for one name, and for all
_MOST_CHARACTERS, _MOST_ROWS = 20_000, 200


def write_page(comparison: Comparison) -> Path:
    data = {
        "title": comparison.folder.name,
        "metric": comparison.metric,
        "table": comparison.runs(),
        "repeats": comparison.repeats(),
        "failures": comparison.failures(),
        "runs": [{"label": comparison.label(r), "curves": _curves(r)} for r in comparison.results],
        "details": _details(comparison.results[0]) if comparison.is_one else None,
    }
    here = Path(__file__).parent
    page = (here / "page.html").read_text(encoding="utf-8")
    page = page.replace("/* page.js */", (here / "page.js").read_text(encoding="utf-8"))
    # With no `<` in it, nothing in the data can end its element.
    page = page.replace("/* data */", json.dumps(data).replace("<", r"\u003c"))
    write_text(path := comparison.folder / "report.html", page)
    return path


def _curves(result: Result) -> dict[str, list[list[Any]]]:
    """For each metric, points of [records, step, epoch, seconds, value]."""
    curves: dict[str, list[list[Any]]] = {}
    for row in result.rows:
        for name, value in row.items():
            if (
                value is not None
                and name not in (*_AXES, "tokens")
                and not name.endswith("/records")
            ):
                curves.setdefault(name, []).append([*map(row.get, _AXES), value])
    return {name: _thinned(points) for name, points in curves.items()}


def _thinned(points: list[list[Any]]) -> list[list[Any]]:
    size = -(-len(points) // _MOST_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [[*group[-1][:-1], statistics.fmean(point[-1] for point in group)] for group in groups]


def _details(result: Result) -> dict[str, Any]:
    folder = result.folder
    picture = folder.picture.read_bytes() if folder.picture.exists() else b""
    return {
        "plan": folder.read("plan").get("text", ""),
        "config": folder.config.read_text(encoding="utf-8") if folder.config.exists() else "",
        "picture": base64.b64encode(picture).decode(),
        "media": _media(folder.media),
    }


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
        return (
            file.read(_MOST_CHARACTERS) if kind == "text" else list(csv.reader(file))[:_MOST_ROWS]
        )
