"""Sends each row to the metrics file, the console and the loggers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from evenstep.clock.plan import Plan
from evenstep.tracking.console import Console
from evenstep.tracking.metrics_file import MetricsFile, Row, finite
from evenstep.tracking.pace import Pace
from evenstep.tracking.run_folder import RunFolder, Status


@dataclass(frozen=True)
class RunInfo:
    folder: RunFolder
    id: str
    name: str
    group: str | None  # the sweep's name
    config: dict[str, Any]
    step: int  # where this sitting starts
    has_epochs: bool
    say: Callable[[str], None]


class Logger(Protocol):
    def start(self, run: RunInfo) -> None: ...

    def log(self, row: Row) -> None: ...

    def finish(self, summary: dict[str, Any]) -> None: ...


class Tracker:
    """Until `start` is called, as it is on rank 0 only, it writes nothing."""

    def __init__(self, plan: Plan, console: Console) -> None:
        self.plan, self.console, self.pace = plan, console, Pace(plan.ruler)
        self.advance = console.advance
        self.last: Row = {}  # the latest value of each metric
        self._folder: RunFolder | None = None
        self._loggers: dict[str, Logger] = {}

    def start(self, run: RunInfo, loggers: dict[str, Logger], resumed: bool) -> None:
        self._folder, self._loggers = run.folder, dict(loggers)
        self._metrics = MetricsFile(run.folder.metrics, run.step if resumed else None)
        self._each_logger(lambda logger: logger.start(run))
        self.console.start(self.plan, run.step)
        self.pace.start(run.step)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        if self._folder is None:
            return
        row = finite({**self._clock(step), "perf/seconds": round(self.pace.seconds, 3), **metrics})
        self.last.update(row)
        self._metrics.append(row)
        self.console.show(row)
        self._each_logger(lambda logger: logger.log(row))

    def flush(self, step: int, best: Row | None) -> None:
        """Called before a checkpoint, whose rows must then be on the disk."""
        if self._folder is not None:
            self._metrics.sync()
            self._folder.write("summary", self.summary("running", step, best))

    def summary(self, status: Status, step: int, best: Row | None) -> dict[str, Any]:
        return {
            "status": status,
            **self._clock(step),
            "last": self.last,
            "best": best and finite(best),
        }

    def finish(self, summary: dict[str, Any]) -> None:
        if self._folder is None:
            return
        self.console.close()
        try:
            self._metrics.close()
            self._folder.write("summary", summary)
        finally:
            self._each_logger(lambda logger: logger.finish(summary))

    def state_dict(self) -> dict[str, Any]:
        return {"last": self.last, "seconds": self.pace.seconds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.last, self.pace.seconds_before = dict(state["last"]), state["seconds"]

    def _clock(self, step: int) -> Row:
        ruler = self.plan.ruler
        return {
            "step": step,
            "records": ruler.records_after(step),
            "epoch": ruler.epoch_after(step),
        }

    def _each_logger(self, call: Callable[[Logger], None]) -> None:
        for name, logger in list(self._loggers.items()):
            try:
                call(logger)
            except Exception as error:  # the files have everything, so training goes on
                del self._loggers[name]
                self.console.say(f"logger.{name} failed and is now off: {error!r}")
