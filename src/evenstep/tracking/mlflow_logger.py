"""`logger=mlflow`. A thread does all the talking, so that a slow server never holds up training."""

import os
import queue
import re
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock

from evenstep.cache import cache_path
from evenstep.errors import missing_extra
from evenstep.tracking.logger import Logger, RunInfo
from evenstep.tracking.media import Media
from evenstep.tracking.metrics_file import Row

_ID = "evenstep.id"
_STATUS = {
    "finished": "FINISHED",
    "pruned": "FINISHED",
    "interrupted": "KILLED",
    "failed": "FAILED",
}
_SECONDS_TO_FINISH = 60
_LONGEST_VALUE = 6000


class MLflow(Logger):
    """Logs the config, the metrics and any media to MLflow. A resume continues the same run there.

    Args:
        tracking_uri: None follows `MLFLOW_TRACKING_URI`, or else is the file `mlflow.db`.
        experiment: Its name. None follows `MLFLOW_EXPERIMENT_NAME`, or else is evenstep.
        axis: What MLflow's step counts.
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        axis: Literal["step", "records"] = "records",
    ) -> None:
        if find_spec("mlflow") is None:
            raise missing_extra("logger=mlflow", "mlflow")
        local = f"sqlite:///{Path('mlflow.db').absolute()}"
        self.uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or local
        self.experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "evenstep"
        self.axis = axis
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._error: Exception | None = None
        self._logged_until: dict[str, int] = {}  # by an earlier attempt

    def start(self, run: RunInfo) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow  # here, since a loader may fork, which is unsafe while a thread imports

        self._mlflow = mlflow
        self._thread = threading.Thread(target=self._work, name="evenstep-mlflow", daemon=True)
        self._thread.start()
        self._send(self._open, run)

    def log(self, row: Row) -> None:
        self._send(self._log, row, int(time.time() * 1000))

    def log_media(self, media: Media) -> None:
        self._send(lambda: self._client.log_artifact(self._run, media.path, f"media/{media.name}"))

    def finish(self, summary: dict[str, Any]) -> None:
        self._send(lambda: self._client.set_terminated(self._run, _STATUS[summary["status"]]))
        self._calls.put(None)
        self._thread.join(_SECONDS_TO_FINISH)
        if self._error is not None or self._thread.is_alive():
            raise self._error or TimeoutError(f"MLflow was not done after {_SECONDS_TO_FINISH} s")

    def _send(self, call: Callable[..., None], *arguments: Any) -> None:
        if self._error is not None:
            raise self._error
        self._calls.put(partial(call, *arguments))

    def _work(self) -> None:
        try:
            for call in iter(self._calls.get, None):
                call()
        except Exception as error:
            self._error = error

    def _open(self, run: RunInfo) -> None:
        # The jobs of a sweep would otherwise all create the store and the experiment at once.
        with FileLock(cache_path("mlflow-lock-v1", self.uri)):
            client = self._client = self._mlflow.MlflowClient(self.uri)
            found = client.get_experiment_by_name(self.experiment)
            experiment = found.experiment_id if found else client.create_experiment(self.experiment)
        if earlier := client.search_runs([experiment], f"tags.`{_ID}` = '{run.id}'"):
            self._run = earlier[0].info.run_id
            client.update_run(self._run, "RUNNING")
            for name in earlier[0].data.metrics:
                history = client.get_metric_history(self._run, name)
                self._logged_until[name] = max(point.step for point in history)
        else:
            tags = {_ID: run.id, "evenstep.folder": str(run.folder.path)}
            tags |= {"evenstep.sweep": run.group} if run.group else {}
            self._run = client.create_run(
                experiment, tags=tags, run_name=run.name[:250]
            ).info.run_id
            values = dict(_flat(run.config)).items()
            client.log_batch(
                self._run, params=[self._mlflow.entities.Param(*pair) for pair in values]
            )
        # A resume may change the config, and no param can be changed.
        client.log_artifact(self._run, run.folder.config)

    def _log(self, row: Row, milliseconds: int) -> None:
        at, metric = int(row[self.axis]), self._mlflow.entities.Metric
        values = {_name(name): value for name, value in row.items() if value is not None}
        new = [name for name in values if at > self._logged_until.get(name, -1)]
        self._logged_until |= dict.fromkeys(new, at)
        self._client.log_batch(
            self._run, [metric(name, values[name], milliseconds, at) for name in new]
        )


def _name(name: str) -> str:
    """With only the characters that MLflow takes."""
    return re.sub(r"[^\w\-. /]", "_", name)[:250]


def _flat(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield _name(f"{prefix}{key}"), str(value)[:_LONGEST_VALUE]
