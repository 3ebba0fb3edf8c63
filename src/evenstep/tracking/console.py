"""What the user sees: a live bar on a terminal, plain lines elsewhere, and a copy in the log."""

import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from evenstep.clock.plan import Plan
from evenstep.tracking.metrics_file import Row

_SECONDS_BETWEEN_LINES = 10.0
_BAR = "{percentage:3.0f}%|{bar}| step {n_fmt}/{total_fmt}, ETA {remaining}{postfix}"


def scores_text(row: Row, split: str = "val") -> str:
    return ", ".join(
        f"{name} {'nan' if value is None else format(value, '.4f')}"
        for name, value in row.items()
        if name.startswith(f"{split}/") and name != f"{split}/records"
    )


class Console:
    def __init__(self, log: Path | None = None, live: bool = True) -> None:
        """Without a log it is silent, as on every rank but rank 0."""
        self.log, self.live = log, live
        self._bar: Any = None
        self._loss: float | None = None
        self._next_update = float("inf")

    def info(self, text: str) -> None:
        if self.log is None:
            return
        self.log_only(text)
        with suppress(OSError):  # a closed terminal or pipe must not end the training
            if self._bar is not None:
                self._bar.clear()
            print(text, flush=True)

    def log_only(self, text: str) -> None:
        """Writes to the log, and not to the terminal."""
        if self.log is not None:
            with suppress(OSError), self.log.open("a", encoding="utf-8", errors="replace") as file:
                print(text, file=file)

    def start(self, plan: Plan, step: int) -> None:
        if self.log is None:
            return
        self._plan, self._first_step, self._started = plan, step, time.monotonic()
        self._next_update = self._started + _SECONDS_BETWEEN_LINES
        if self.live and sys.stderr.isatty():
            tqdm.monitor_interval = 0  # its thread would be copied into forked workers
            self._bar = tqdm(
                total=plan.total_steps, initial=step, bar_format=_BAR, leave=False, smoothing=0
            )
            self._next_update = self._started

    def advance(self, step: int) -> None:
        if (now := time.monotonic()) < self._next_update:
            return
        if self._bar is None:
            self._line(step, "")
            return
        self._next_update = now + 0.1
        self._bar.n = step
        self._bar.set_postfix_str(self._progress(step))

    def show(self, row: Row) -> None:
        self._loss = row.get("train/loss", self._loss)
        if self.log is not None and (scores := scores_text(row)):
            self._line(row["step"], f" | {scores}")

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
        parts += [] if self._loss is None else [f"loss {self._loss:.4f}"]
        rate = records / max(time.monotonic() - self._started, 1e-9)
        return ", ".join([*parts, f"{rate:,.0f} records/s"])
