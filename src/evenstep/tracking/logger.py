"""What the engine asks of a logger."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from evenstep.tracking.media import Media
from evenstep.tracking.metrics_file import Row
from evenstep.tracking.run_folder import RunFolder


@dataclass(frozen=True)
class RunInfo:
    """What a logger is told about the run.

    Args:
        folder: The run's folder. `folder.path` is its `Path`.
        id: Stays the same when the run is resumed.
        name: The run's overrides, or else its folder's name.
        group: The name of the sweep's folder, or None.
        config: The resolved config, as plain dicts and lists.
        step: Where this attempt starts: 0, or the step of a checkpoint.
        has_epochs: False under `schedule=by_batches`.
        info: Prints a line, and adds it to `train.log`.
    """

    folder: RunFolder
    id: str
    name: str
    group: str | None
    config: dict[str, Any]
    step: int
    has_epochs: bool
    info: Callable[[str], None]


class Logger(Protocol):
    """Gets each row of metrics, on rank 0. Only `log` is required.

    A logger that raises is switched off with a message, and training goes on.
    """

    def start(self, run: RunInfo) -> None:
        """Before the first step, and again at each resume."""
        return None

    @abstractmethod
    def log(self, row: Row) -> None:
        """One row of `metrics.jsonl`."""

    def log_media(self, media: Media) -> None:
        """A logged image, text or table, once its file is written."""
        return None

    def finish(self, summary: dict[str, Any]) -> None:
        """With the content of `summary.json`, when the run finishes, stops or fails."""
        return None
