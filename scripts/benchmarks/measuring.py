"""Takes turns between contenders, and prints medians, spread and ratios."""

import gc
import io
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from evenstep.commands.main import main
from evenstep.reports.tables import aligned

Result = tuple[str, dict[str, list[float]]]


def compare(
    title: str, contenders: dict[str, Callable[[], float]], peer: str, rounds: int
) -> Result:
    """The ratio is the median of each round's, so a slow spell of the machine cancels out."""
    found: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            found[name].append(float(contenders[name]()))
            gc.collect()  # which stops a DataLoader's workers
    rows = []
    for name, values in found.items():
        ratio = statistics.median(a / b for a, b in zip(values, found[peer], strict=True))
        rows.append([name, statistics.median(values), min(values), max(values), f"{ratio:.2f}x"])
    print(f"\n{title}\n{aligned(['', 'median', 'least', 'most', f'to {peer}'], rows)}", flush=True)
    return title, found


def rate(batches: Iterable[Any], batch_size: int, seconds: float) -> float:
    """Records a second, after the workers have started and a third as long for warming up."""
    batches = iter(batches)
    next(batches)
    for length in (seconds / 3, seconds):
        start, count = time.perf_counter(), 0
        # Two at a time, since two workers deliver in pairs.
        while (took := time.perf_counter() - start) < length:
            next(batches), next(batches)
            count += 2 * batch_size
    return count / took


def command(*arguments: object, status: int = 0) -> str:
    with redirect_stdout(printed := io.StringIO()):
        if main(list(map(str, arguments))) != status:
            raise SystemExit(f"evenstep {arguments} failed")
    return printed.getvalue()


def trained(*overrides: str) -> list[dict[str, Any]]:
    """The metrics of a real run."""
    with tempfile.TemporaryDirectory() as run:
        command("train", *overrides, f"hydra.run.dir={run}")
        return list(map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines()))


def pace(rows: list[dict[str, Any]]) -> float:
    """Records a second over a run, after its first fifth."""
    rates = [row["perf/records_per_s"] for row in rows if "perf/records_per_s" in row]
    return statistics.harmonic_mean(rates[len(rates) // 5 :])


def plot(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((11, 3.2), layout="constrained")
    for axes, (title, found) in zip(
        figure.subplots(1, len(results), squeeze=False)[0], results, strict=True
    ):
        medians = [statistics.median(values) for values in found.values()]
        spread = [
            [abs(end(v) - statistics.median(v)) for v in found.values()] for end in (min, max)
        ]
        colours = ["#0072b2" if name.startswith("evenstep") else "#aaaaaa" for name in found]
        bars = axes.barh(list(found), medians, xerr=spread, color=colours)
        axes.bar_label(bars, [f"{median:,.0f}" for median in medians], padding=4)
        axes.set_title(title.partition(" (")[0], fontsize=10)
        axes.set_xlabel("images a second: median, least and most")
        axes.margins(x=0.2)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.locator_params("x", nbins=5)
        axes.spines[["top", "right"]].set_visible(False)
        axes.invert_yaxis()
    figure.savefig(path, dpi=90)
