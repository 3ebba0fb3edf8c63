"""`summary.tex`: the settings as a booktabs table, in which users' text stays text."""

import math
import statistics

from evenstep.reports.intervals import CONFIDENCE, Standing, mean_interval
from evenstep.reports.summary import Summary
from evenstep.reports.tables import printable

FIRST_LINE = r"% Written by evenstep report. It needs \usepackage{booktabs}."
_ON_DIFFERENCES = (
    "% A difference is from the best mean, with Games-Howell's simultaneous interval.",
    "% Bold: the best, or all that cannot be told from it.",
)
_MOST_KEYS = 4  # with more, a setting goes by its name
_ESCAPES = {each: f"\\{each}" for each in "&%$#_{}"} | {each: f"{{{each}}}" for each in "[]*"}
_ESCAPES |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_ESCAPES |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "-": "{-}"}


def latex_table(summary: Summary) -> str:
    comparison, keys = summary.comparison, summary.comparison.setting_keys
    by_keys = 0 < len(keys) <= _MOST_KEYS
    has_tests = any(setting.test for setting in summary.settings)
    digits = _digits([setting.best for setting in summary.settings])
    names = keys if by_keys else ["setting"]
    has_rivals = any(standing.mark for standing in summary.standings)
    headings = [*names, "runs", summary.metric, *["difference"][:has_rivals], *["test"][:has_tests]]
    rows = []
    for setting, standing in zip(summary.settings, summary.standings, strict=True):
        cells = comparison.setting_cells(setting.runs[0]) if by_keys else [summary.name(setting)]
        score = _score(setting.best, digits, is_bold=standing.mark in ("best", "tied"))
        if setting.metric != summary.metric:
            score += f" ({_text(setting.metric)})"
        row = [*map(_text, cells), str(len(setting.finished)), score]
        row += [_behind(standing, digits)][:has_rivals]
        rows.append([*row, *[_score(setting.test, digits)][:has_tests]])
    lines = [
        FIRST_LINE,
        f"% Means over seeds and folds, with {CONFIDENCE:.0%} confidence intervals (Student's t).",
        *(_ON_DIFFERENCES if has_rivals else ()),
        *(f"% {caveat}" for caveat in [summary.caveat()] if caveat),
        r"\begin{tabular}{" + "l" * len(names) + "r" * (len(headings) - len(names)) + "}",
        r"\toprule",
        " & ".join(map(_text, headings)) + r" \\",
        r"\midrule",
        *(" & ".join(row) + r" \\" for row in rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _text(text: str) -> str:
    return "".join(_ESCAPES.get(character, character) for character in printable(text))


def _digits(settings: list[list[float]]) -> int:
    """Enough for two figures of the narrowest interval or, with none, for four of a score."""
    intervals = filter(None, map(mean_interval, settings))
    margins = [(high - low) / 2 for low, high in intervals if high > low]
    sizes = [
        abs(score) for scores in settings for score in scores if math.isfinite(score) and score
    ]
    unit = min(margins) / 10 if margins else min(sizes, default=1) / 1000
    return min(max(-math.floor(math.log10(unit)), 0), 12)


def _score(scores: list[float], digits: int, is_bold: bool = False) -> str:
    if not scores or math.isnan(mean := statistics.fmean(scores)):
        return "NaN" if scores else "--"
    text = rf"\mathbf{{{mean:.{digits}f}}}" if is_bold else f"{mean:.{digits}f}"
    if interval := mean_interval(scores):
        text += rf" \pm {interval[1] - mean:.{digits}f}"
    return f"${text}$"


def _behind(standing: Standing, digits: int) -> str:
    if standing.difference is None:
        return "--"
    text = f"{standing.difference:+.{digits}f}"
    if standing.interval is not None:
        text += rf" \pm {standing.interval[1] - standing.difference:.{digits}f}"
    return f"${text}$"
