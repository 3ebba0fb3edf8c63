"""The final score against compute, for settings that differ in how much they took."""

import statistics
from collections import defaultdict
from typing import Any

from evenstep.reports.summary import Summary, mean_and_spread

_LENGTH = "schedule.length"


def compute_plot(summary: Summary) -> dict[str, Any] | None:
    """A line joins the settings that differ only in their length. It is drawn by `chart.js`."""
    comparison, lines = summary.comparison, defaultdict(list)
    for number, setting in enumerate(summary.settings):
        flops = [run.summary.get("flops") or 0 for run in setting.finished]
        mean, spread = mean_and_spread(setting.last)
        if setting.metric != summary.metric or mean is None or mean != mean or not all(flops):
            continue
        pairs = zip(comparison.setting_keys, comparison.setting_cells(setting.runs[0]), strict=True)
        label = " ".join(f"{key}={cell}" for key, cell in pairs if cell and key != _LENGTH)
        point = {"x": statistics.fmean(flops), "y": mean, "spread": spread or 0}
        lines[label or "each length"].append(point | {"runs": len(flops), "setting": number})
    amounts = [point["x"] for points in lines.values() for point in points]
    if not amounts or max(amounts) < 1.5 * min(amounts):
        return None
    return {
        "title": f"final {summary.metric} against compute",
        "x": "FLOPs",
        "y": f"final {summary.metric}",
        "lines": [
            {"label": label, "points": sorted(points, key=lambda point: point["x"])}
            for label, points in lines.items()
        ],
    }
