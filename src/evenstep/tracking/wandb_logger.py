"""wandb, kept in a process of its own so that it can neither block nor kill the training."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any, Literal

from evenstep.errors import UserError, require_at_least
from evenstep.tracking.logger import Logger, RunInfo
from evenstep.tracking.media import Media
from evenstep.tracking.metrics_file import Row


class Wandb(Logger):
    """Logs to Weights & Biases, or offline if there is no key or no network.

    Args:
        project: The wandb project. None is the variable `WANDB_PROJECT`, or else evenstep.
        entity: The wandb user or team. None is the key's default.
        name: The run's display name. None is its overrides.
        group: The run's group. None is the name of its sweep's folder.
        tags: The run's tags.
        mode: None follows the variable `WANDB_MODE`.
        axis: What the curves' x axis counts.
        timeout: Seconds to wait for the connection, and for the upload at the end.
    """

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        group: str | None = None,
        tags: list[str] | None = None,
        mode: Literal["online", "offline", "disabled"] | None = None,
        axis: Literal["step", "records", "epoch"] = "records",
        timeout: float = 30.0,
    ) -> None:
        require_at_least("logger.wandb.timeout", timeout, 1)
        project = project or os.environ.get("WANDB_PROJECT") or "evenstep"
        for key, value in {"project": project, "entity": entity or ""}.items():
            if len(value) > 128 or set(value) & set("/\\#?%:"):
                raise UserError(
                    f"logger.wandb.{key}={value}, but wandb takes at most 128 characters there, "
                    "and none of / \\ # ? % :"
                )
        for tag in tags or ():
            if not 1 <= len(tag) <= 64:
                raise UserError(f"logger.wandb.tags has {tag!r}, but a tag has 1 to 64 characters.")
        self.options = {"project": project, "entity": entity, "tags": tags, "mode": mode}
        self.name, self.group, self.axis, self.timeout = name, group, axis, timeout
        self._outbox: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()

    def start(self, run: RunInfo) -> None:
        self.info = run.info
        axis = "records" if self.axis == "epoch" and not run.has_epochs else self.axis
        names = {"id": run.id, "name": self.name or run.name, "group": self.group or run.group}
        self._outbox.put(
            {
                "init": {**self.options, **names, "config": run.config},
                "folder": str(run.folder.path),
                "step": run.step,
                "axis": axis,
                "timeout": self.timeout,
            }
        )
        with (run.folder.path / "wandb.log").open("a") as errors:
            self._relay = subprocess.Popen(
                [sys.executable, "-m", "evenstep.tracking.wandb_relay"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                start_new_session=True,  # it outlives a Ctrl-C, to say how the run ended
            )
        self._threads = [
            threading.Thread(target=f, daemon=True) for f in (self._send, self._print_messages)
        ]
        for thread in self._threads:
            thread.start()

    def log(self, row: Row) -> None:
        self._outbox.put({"row": row})

    def log_media(self, media: Media) -> None:
        self._outbox.put({"row": media.clock, "media": [media.kind, media.name, str(media.path)]})

    def finish(self, summary: dict[str, Any]) -> None:
        self._outbox.put({"summary": summary})
        self._outbox.put(None)
        try:
            # The relay keeps to its own time limits: one to connect, one to upload.
            status = self._relay.wait(2 * self.timeout + 60)
        except subprocess.TimeoutExpired:
            os.killpg(self._relay.pid, signal.SIGKILL)
            status = self._relay.wait()
        for thread in self._threads:
            thread.join(1)
        if status > 0:
            self.info("wandb failed; wandb.log says why. metrics.jsonl has every number.")

    def _send(self) -> None:
        assert self._relay.stdin is not None
        with suppress(OSError), self._relay.stdin as pipe:
            for message in iter(self._outbox.get, None):
                print(json.dumps(message), file=pipe, flush=True)

    def _print_messages(self) -> None:
        assert self._relay.stdout is not None
        with self._relay.stdout as pipe:
            for line in pipe:
                self.info(line.rstrip())
