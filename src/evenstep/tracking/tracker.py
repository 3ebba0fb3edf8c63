"""Sends each row to the metrics file, the console and the loggers."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from operator import methodcaller
from typing import Any

from evenstep.clock.plan import Plan
from evenstep.tracking.console import Console
from evenstep.tracking.logger import Logger, RunInfo
from evenstep.tracking.losses import History, LossFile
from evenstep.tracking.media import Kind, Media, find_media, write_media
from evenstep.tracking.metrics_file import MetricsFile, Row, each_row, finite
from evenstep.tracking.run_folder import RunFolder, Status
from evenstep.tracking.throughput import Throughput


class Tracker:
    """It writes nothing until `start` is called, which happens on rank 0 only."""

    def __init__(
        self, plan: Plan, console: Console, throughput: Throughput, has_checkpoint: bool = False
    ) -> None:
        self.plan, self.console, self.throughput = plan, console, throughput
        self.advance = console.advance
        self.last: Row = {}  # the latest value of each metric
        self.pending: dict[str, float] = {}  # what hooks have logged for this step's row
        self.has_checkpoint = has_checkpoint  # a resume refuses if it then finds none
        self.weights_hash: str | None = None  # of `last.pt`
        self._folder: RunFolder | None = None
        self._loggers: dict[str, Logger] = {}

    def start(
        self, run: RunInfo, loggers: dict[str, Logger], losses: list[str], resumed: bool
    ) -> None:
        self._folder, self._loggers = run.folder, dict(loggers)
        self._metrics = MetricsFile(run.folder.metrics, run.step if resumed else None)
        self._losses = LossFile(run.folder.losses, losses, run.step, resumed)
        for _, _, step, path in find_media(run.folder.media):
            if step > run.step:  # of an attempt that got further than its checkpoint
                path.unlink()
        self._each_logger(lambda logger: logger.start(run))
        self.console.start(self.plan, run.step)
        self.throughput.start(run.step)

    def add_loggers_from_the_start(self, run: RunInfo, loggers: dict[str, Logger]) -> None:
        """For a run whose first steps were copied from another: they get all that was logged."""
        self._loggers = dict(loggers)
        self._each_logger(lambda logger: logger.start(replace(run, step=0)))
        found = find_media(run.folder.media)
        media = [Media(kind, name, path, self._clock(step)) for kind, name, step, path in found]
        rows = each_row(run.folder.metrics) if loggers else ()
        calls = [(each.clock["step"], methodcaller("log_media", each)) for each in media]
        calls += [(row["step"], methodcaller("log", row)) for row in rows]
        for _, call in sorted(calls, key=lambda pair: pair[0]):
            self._each_logger(call)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        """Writes a row if there is anything in it. A step that has one already gets it extended."""
        if not (metrics or self.pending):
            return
        metrics, self.pending = metrics | self.pending, {}
        if self._folder is None:
            return
        row = finite(
            {**self._clock(step), "perf/seconds": round(self.throughput.seconds, 3), **metrics}
        )
        with self._folder.writing():
            (self._metrics.extend if self.last.get("step") == step else self._metrics.append)(row)
        self.last.update(row)
        self.console.show(row)
        self._each_logger(lambda logger: logger.log(row))

    def log_losses(self, histories: list[History]) -> None:
        if self._folder is not None and any(histories):
            with self._folder.writing():
                self._losses.append(histories)
            if histories[0]:  # with phases, the first one's
                self.console.note_loss(*histories[0][-1])

    def log_media(self, step: int, kind: Kind, name: str, content: Any) -> None:
        if self._folder is not None:
            with self._folder.writing():
                path = write_media(self._folder.media, step, kind, name, content)
            self._each_logger(lambda to: to.log_media(Media(kind, name, path, self._clock(step))))

    def flush(self, summary: dict[str, Any]) -> None:
        """From the thread that saves a checkpoint, whose rows must then be on the disk."""
        if self._folder is not None:
            with self._folder.writing():
                self._metrics.sync()
                self._losses.sync()
                self._folder.write("summary", summary)

    def note_saved(self, summary: dict[str, Any], weights_hash: str | None, is_last: bool) -> None:
        self.has_checkpoint = True
        if is_last:
            self.weights_hash = weights_hash
        self.flush(summary | {"has_checkpoint": True, "weights_hash": self.weights_hash})

    def summary(self, status: Status, step: int, best: Row | None) -> dict[str, Any]:
        return {
            "status": status,
            **self._clock(step),
            "last": self.last,
            "best": best and finite(best),
            "has_checkpoint": self.has_checkpoint,
            "weights_hash": self.weights_hash,
        }

    def finish(self, summary: dict[str, Any]) -> None:
        if self._folder is None:
            return
        self.console.close()
        try:
            self._metrics.close()
            with suppress(OSError):  # on a full disk, the summary matters more
                self._losses.file.close()
            self._folder.write_last_summary(summary)
        finally:
            self._each_logger(lambda logger: logger.finish(summary))

    def state_dict(self) -> dict[str, Any]:
        return {
            "last": self.last,
            "seconds": self.throughput.seconds,
            "pending": self.pending,
            "flops": self.throughput.flops_per_record,  # which a resume is built with
        }

    def load_state_dict(self, state: dict[str, Any], weights_hash: str | None) -> None:
        self.weights_hash = weights_hash
        self.last, self.throughput.seconds_before = dict(state["last"]), state["seconds"]
        self.pending = dict(state["pending"])

    def _clock(self, step: int) -> Row:
        ruler = self.plan.ruler
        records = ruler.records_after(step)
        clock = {"step": step, "records": records, "epoch": ruler.epoch_after(step)}
        amounts = {"tokens": ruler.tokens_per_record, "flops": self.throughput.flops_per_record}
        return clock | {name: records * amount for name, amount in amounts.items() if amount}

    def _each_logger(self, call: Callable[[Logger], None]) -> None:
        for name, logger in list(self._loggers.items()):
            try:
                call(logger)
            except Exception as error:  # the files have everything, so training goes on
                del self._loggers[name]
                self.console.info(f"logger.{name} failed and is now off: {error!r}")
