"""The process that talks to wandb. It reads JSON lines: the run, its rows, and its summary."""

import html
import json
import os
import queue
import shlex
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from evenstep.signals import STOP_SIGNALS, when_orphaned
from evenstep.spreadsheets import read_csv
from evenstep.storage import read_json, write_json
from evenstep.tracking.metrics_file import Row, each_row

_FORMAT = 1


def main() -> None:
    for number in STOP_SIGNALS:  # a cluster signals every process, and the run ends this one
        signal.signal(number, lambda *_: None)
    messages = _messages()
    start = next(messages)
    folder, timeout = Path(start["folder"]), start["timeout"]
    run = _open_run(start)
    run.define_metric(start["axis"])
    run.define_metric("*", step_metric=start["axis"])

    # What an earlier attempt wrote but never sent goes first, so the curves have no gap.
    mark = folder / "wandb" / "logged.json"
    sent = read_json(mark, _FORMAT)["step"] if mark.exists() else -1
    if not run.offline:
        sent = run.summary.get("step", -1) if run.resumed else -1
    for row in each_row(folder / "metrics.jsonl"):
        if sent < row["step"] <= start["step"]:
            sent = _log(run, row)

    summary: dict[str, Any] = {"status": "failed"}  # unless the run sends its own
    sent_before = sent
    for message in messages:
        if "row" in message and message["row"]["step"] > sent_before:
            if "media" in message:
                _log(run, message["row"] | _media(*message["media"]))
            else:
                sent = _log(run, message["row"])
        summary = message.get("summary", summary)
    best = {f"best/{name}": value for name, value in (summary.get("best") or {}).items()}
    run.summary.update({"status": summary["status"], **best})

    # Every offline attempt has a folder. wandb skips those that it has uploaded already.
    parts = sorted({*map(str, folder.glob("wandb/offline-run-*")), str(Path(run.dir).parent)})
    sync = shlex.join(["wandb", "sync", *([] if run.offline else ["--include-online"]), *parts])
    watchdog = threading.Timer(
        timeout, _abandon, [f"wandb did not answer. To upload later: {sync}"]
    )
    watchdog.daemon = True
    watchdog.start()
    offline = run.offline
    if summary["status"] == "interrupted":
        run.mark_preempting()  # with an exit code above 0, wandb then shows it as pre-empted
    run.finish(exit_code={"finished": 0, "pruned": 0, "interrupted": 75}.get(summary["status"], 1))
    if offline:
        write_json(mark, {"format": _FORMAT, "step": sent})
        _info(f"wandb logged offline. To upload: {sync}")


def _messages() -> Iterator[dict[str, Any]]:
    inbox: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()

    def read() -> None:
        with suppress(ValueError), open(0, encoding="utf-8", closefd=False) as pipe:
            for line in pipe:
                inbox.put(message := json.loads(line))
                if "summary" in message:
                    break
        inbox.put(None)

    threading.Thread(target=read, daemon=True).start()
    # The run's forked workers hold the pipe open too, so it may stay open after the run has died.
    when_orphaned(lambda: threading.Timer(1, inbox.put, [None]).start())
    return iter(inbox.get, None)


def _open_run(start: dict[str, Any]) -> Any:
    import wandb

    options = {name: value for name, value in start["init"].items() if value is not None}
    options |= {"dir": start["folder"], "resume": "allow"}
    settings = {"silent": True, "console": "off", "init_timeout": start["timeout"]}
    try:
        run = wandb.init(**options, settings=wandb.Settings(**settings))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        _info(f"wandb goes on offline: {cause}")
        wandb.teardown()  # its service still holds the failed run's id
        settings |= {"init_timeout": 60}
        options["mode"] = "offline"
        return wandb.init(**options, settings=wandb.Settings(**settings))
    if not run.offline and run.url:
        _info(f"wandb: {run.url}")
    return run


def _log(run: Any, row: Row) -> int:
    run.log({name: value for name, value in row.items() if value is not None})
    return row["step"]


def _media(kind: str, name: str, path: str) -> dict[str, Any]:
    import wandb

    if kind == "image":
        return {name: wandb.Image(path)}
    with Path(path).open(encoding="utf-8", newline="") as file:
        if kind == "text":
            return {name: wandb.Html(f"<pre>{html.escape(file.read())}</pre>")}
        columns, *rows = read_csv(file)
    return {name: wandb.Table(list(columns), rows)}


def _info(text: str) -> None:
    with suppress(OSError):
        print(text, file=sys.stdout, flush=True)


def _abandon(text: str) -> None:
    _info(text)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
