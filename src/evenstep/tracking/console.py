"""What the user sees: a live bar on a terminal, plain lines elsewhere, and a copy in the log."""

import math
import sys
import time
from typing import Any

from tqdm import tqdm

from evenstep.clock.plan import Plan
from evenstep.tracking.metrics_file import Row
from evenstep.tracking.output import RunLog

_SECONDS_BETWEEN_LINES = 10.0
_BAR = "{percentage:3.0f}%|{bar}| step {n_fmt}/{total_fmt}, ETA {remaining}{postfix}"


def scores_text(row: Row, split: str = "val") -> str:
    return ", ".join(
        f"{name} {'nan' if value is None else format(value, '.4f')}"
        for name, value in row.items()
        if name.startswith(f"{split}/") and not name.endswith("/records")
    )


class Console:
    def __init__(self, log: RunLog | None = None, live: bool = True, quiet: bool = False) -> None:
        """Without a log it is silent, as on every rank but rank 0. `quiet` writes only to the log.

        Make it before the streams are copied to the log, so that the bar stays out of there.
        """
        self.log, self.live, self.quiet, self._terminal = log, live, quiet, sys.stderr
        self._bar: Any = None
        self._loss = (0, math.nan)  # the latest step whose loss has reached the host, and that
        self._next_update = float("inf")

    def info(self, text: str) -> None:
        if self.log is None or self.quiet:
            self.log_only(text)
            return
        if self._bar is not None:
            self._bar.clear()
        print(text, flush=True)

    def log_only(self, text: str) -> None:
        if self.log is not None:
            self.log.write(f"{text}\n")

    def start(self, plan: Plan, step: int) -> None:
        if self.log is None:
            return
        self._plan, self._first_step, self._started = plan, step, time.monotonic()
        self._next_update = self._started + _SECONDS_BETWEEN_LINES
        if self.live and self._terminal.isatty():
            tqdm.monitor_interval = 0  # its thread would be copied into forked workers
            self._bar = tqdm(
                total=plan.total_steps,
                initial=step,
                bar_format=_BAR,
                leave=False,
                smoothing=0,
                file=self._terminal,
            )
            self._next_update = self._started

    def advance(self, step: int) -> None:
        if (now := time.monotonic()) < self._next_update:
            return
        if self._bar is None:
            if now > self._next_update + _SECONDS_BETWEEN_LINES:  # no row, with its loss, has come
                self._line(step, "")
            return
        self._next_update = now + 0.1
        self._bar.n = step
        self._bar.set_postfix_str(self._progress(step))

    def show(self, row: Row) -> None:
        if self.log is not None and (scores := scores_text(row)):
            self._line(row["step"], f" | {scores}")
        elif self._bar is None and time.monotonic() >= self._next_update:
            self._line(row["step"], "")

    def note_loss(self, step: int, loss: float) -> None:
        self._loss = step, loss

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def _line(self, step: int, suffix: str) -> None:
        now, total = time.monotonic(), self._plan.total_steps
        left = (now - self._started) * (total - step) / max(step - self._first_step, 1)
        eta = f", ETA {tqdm.format_interval(left)}" if 0 < step < total else ""
        self.info(f"step {step}/{total}, {self._progress(step)}{eta}{suffix}")
        if self._bar is None:
            self._next_update = now + _SECONDS_BETWEEN_LINES

    def _progress(self, step: int) -> str:
        ruler = self._plan.ruler
        records = ruler.records_after(step) - ruler.records_after(self._first_step)
        parts = [] if (epoch := ruler.epoch_after(step)) is None else [f"epoch {epoch:.2f}"]
        at, loss = self._loss
        if step and at == step:
            parts.append(f"loss {loss:.4f}")
        elif at and self._bar is not None:  # asking for a later one would wait for the GPU
            parts.append(f"loss {loss:.4f} at step {at}")
        rate = records / max(time.monotonic() - self._started, 1e-9)
        return ", ".join([*parts, f"{rate:,.{0 if rate >= 10 else 2}f} records/s"])
