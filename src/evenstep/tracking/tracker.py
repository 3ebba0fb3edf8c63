"""Sends each row to the metrics file, the console and the loggers."""

from collections.abc import Callable
from typing import Any

from evenstep.clock.plan import Plan
from evenstep.tracking.console import Console
from evenstep.tracking.logger import Logger, RunInfo
from evenstep.tracking.metrics_file import MetricsFile, Row, finite
from evenstep.tracking.run_folder import RunFolder, Status
from evenstep.tracking.throughput import Throughput


class Tracker:
    """It writes nothing until `start` is called, which happens on rank 0 only."""

    def __init__(self, plan: Plan, console: Console) -> None:
        self.plan, self.console, self.throughput = plan, console, Throughput(plan.ruler)
        self.advance = console.advance
        self.last: Row = {}  # the latest value of each metric
        self.has_checkpoint = False
        self._folder: RunFolder | None = None
        self._loggers: dict[str, Logger] = {}

    def start(self, run: RunInfo, loggers: dict[str, Logger], resumed: bool) -> None:
        self._folder, self._loggers = run.folder, dict(loggers)
        self._metrics = MetricsFile(run.folder.metrics, run.step if resumed else None)
        self._each_logger(lambda logger: logger.start(run))
        self.console.start(self.plan, run.step)
        self.throughput.start(run.step)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        if self._folder is None:
            return
        row = finite(
            {**self._clock(step), "perf/seconds": round(self.throughput.seconds, 3), **metrics}
        )
        self.last.update(row)
        with self._folder.writing():
            self._metrics.append(row)
        self.console.show(row)
        self._each_logger(lambda logger: logger.log(row))

    def flush(self, step: int, best: Row | None) -> None:
        """Called before a checkpoint, whose rows must then be on the disk."""
        if self._folder is not None:
            with self._folder.writing():
                self._metrics.sync()
                self._folder.write("summary", self.summary("running", step, best))

    def summary(self, status: Status, step: int, best: Row | None) -> dict[str, Any]:
        return {
            "status": status,
            **self._clock(step),
            "last": self.last,
            "best": best and finite(best),
            "has_checkpoint": self.has_checkpoint,
        }

    def finish(self, summary: dict[str, Any]) -> None:
        if self._folder is None:
            return
        self.console.close()
        try:
            self._metrics.close()
            self._folder.write_last_summary(summary)
        finally:
            self._each_logger(lambda logger: logger.finish(summary))

    def state_dict(self) -> dict[str, Any]:
        return {"last": self.last, "seconds": self.throughput.seconds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.last, self.throughput.seconds_before = dict(state["last"]), state["seconds"]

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
                self.console.info(f"logger.{name} failed and is now off: {error!r}")
