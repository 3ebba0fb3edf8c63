"""`checkpoint.remote`: a copy of the run's folder in an object store.

Its `mirror.json` names the run and the attempt that may write there. Files go up in an order that
leaves a run that can be resumed at every moment: config, metrics, shards, `best.pt`, `last.pt`,
and last the summary, which until then says that the run is not finished.
"""

import json
import os
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from evenstep.errors import UserError
from evenstep.storage import require_format, staging
from evenstep.stores.errors import StoreError
from evenstep.stores.url import Stamp, Url
from evenstep.tracking.own_files import FOLDERS, is_code, is_own, own_files
from evenstep.tracking.run_folder import RunFolder

FORMAT = 1
CLAIM, SUMMARY = "mirror.json", "summary.json"
UNFINISHED = ".downloading"  # in a folder into which a mirror is being copied
_SECONDS_BEFORE_SAYING_SO = 2.0

_Opened = dict[str, IO[bytes] | None]  # by name in the run's folder


def read_claim(url: Url) -> dict[str, Any] | None:
    try:
        claim = json.loads((url / CLAIM).read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        claim = None
    require_format(url / CLAIM, claim, FORMAT)
    return claim


def read_summary(url: Url) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError):
        return json.loads((url / SUMMARY).read_bytes())
    return {}


def mirrored_files(url: Url) -> dict[str, Stamp]:
    """Other folders under the URL are not the run's: they may be the jobs of a sweep."""
    folders, files = url.children()
    for folder in folders:
        files |= folder.files() if folder.name in FOLDERS else {}
    names = {str(each.relative_to(url)): stamp for each, stamp in files.items()}
    return {name: stamp for name, stamp in names.items() if name != CLAIM and name[0] != "."}


def download(url: Url, folder: Path, names: list[str]) -> None:
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda name: (url / name).download(folder / name), names))
    except FileNotFoundError as error:
        raise UserError(f"{url} changed while it was being read. Try again.") from error
    except OSError as error:
        raise UserError(f"{url} cannot be copied to {folder}: {error.strerror}.") from error


class Mirror:
    """It uploads in a thread. A save that comes while an upload waits takes that one's place."""

    def __init__(
        self, url: Url, folder: RunFolder, info: Callable[[str], None], sends_code: bool
    ) -> None:
        self.url, self.folder, self.info, self.sends_code = url, folder, info, sends_code
        self._finished: dict[str, Any] | None = None  # the summary there, if it says so
        self.is_taken_over = False
        self._attempt = uuid.uuid4().hex
        self._sent: dict[str, Any] = {}  # what each object is a copy of, or None if not known
        self._lock = threading.Lock()
        self._next: _Opened | None = None
        self._thread: threading.Thread | None = None

    def restore(self) -> None:
        """Replaces the folder's run with the mirror's, once all of that has arrived."""
        top = self.folder.path
        names = [
            name for name in mirrored_files(self.url) if is_own(name) or not (top / name).exists()
        ]
        with staging(top) as stage:
            download(self.url, stage, names)
            (unfinished := top / UNFINISHED).touch()
            for name in {"checkpoints/best.pt", "checkpoints/last.pt"} - {*names}:
                (top / name).unlink(missing_ok=True)
            for name in names:
                (top / name).parent.mkdir(parents=True, exist_ok=True)
                (stage / name).replace(top / name)
        self._sent = {name: _version((top / name).stat()) for name in names}
        unfinished.unlink()

    def claim(self, run_id: str, config: dict[str, Any], links: dict[str, str]) -> None:
        """From now on, an earlier attempt that is still alive may not write there."""
        before = read_claim(self.url)
        mine = {"format": FORMAT, "id": run_id, "attempt": self._attempt}
        content = json.dumps(mine | {"config": config, "links": links}, indent=2).encode()
        if before is None or before["id"] == run_id:
            (self.url / CLAIM).write(content)
        if not self._is_ours():
            raise UserError(
                f"another run has just taken {self.url}.\nUse another checkpoint.remote."
            )
        self._sent = dict.fromkeys(mirrored_files(self.url)) | self._sent
        summary = read_summary(self.url)
        self._finished = summary if summary.get("status") == "finished" else None

    def check_is_ours(self) -> None:
        if self.is_taken_over:
            raise UserError(
                f"another process has continued this run from {self.url}, or deleted it, so this "
                "one has stopped.\nTo go on here as well, resume it with checkpoint.remote=null."
            )

    def request(self, checkpoints: list[Path]) -> None:
        """Call it between saves. The files are opened now, so that later saves change nothing."""
        opened = self._open(checkpoints)
        with self._lock:
            _close(self._next)
            self._next = opened
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, daemon=True)
                self._thread.start()

    def finish(self, checkpoints: list[Path]) -> None:
        """Returns once the mirror is up to date."""
        with self._lock:
            _close(self._next)
            self._next, thread = None, self._thread
        waiting = (
            f"{self.folder} is saved. Waiting for the upload to its mirror {self.url}. If that is "
            "cut short, the same command sends the rest."
        )
        notice = threading.Timer(_SECONDS_BEFORE_SAYING_SO, self.info, [waiting])
        notice.start()
        try:
            if thread is not None:
                thread.join()
            self._upload(self._open(checkpoints))
        except StoreError as error:
            raise UserError(
                f"{self.folder} is saved, but its mirror is behind: {error}\n"
                "Then run the same command again, which uploads what is missing."
            ) from error
        finally:
            notice.cancel()
        self.check_is_ours()

    def _open(self, checkpoints: list[Path]) -> _Opened:
        paths = [*checkpoints, *filter(Path.exists, [self.folder.path / SUMMARY])]
        opened: _Opened = {}
        for path in paths:  # a run may keep more checkpoints than it may open files
            name = str(path.relative_to(self.folder.path))
            is_sent = name != SUMMARY and self._sent.get(name) == _version(path.stat())
            opened[name] = None if is_sent else path.open("rb")
        return opened

    def _work(self) -> None:
        while True:
            with self._lock:
                opened, self._next = self._next, None
                if opened is None:
                    self._thread = None
                    return
            try:
                self._upload(opened)
            except Exception as error:  # the folder has everything, so training goes on
                cause = str(error).partition("\n")[0]
                self.info(f"Warning: the mirror is behind, and the next save tries again: {cause}")

    def _upload(self, opened: _Opened) -> None:
        try:
            if not self._is_ours():
                return
            self._reopen_finished_run(opened)
            others = self._other_files()
            self._send_file("config.yaml")  # before run.json, which says what format it is in
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(self._send_file, others))
                shards = [name for name in opened if name.endswith(".safetensors")]
                list(pool.map(self._send, shards, map(opened.get, shards)))
            for name in (name for name in opened if name not in shards):
                if name.endswith(".pt") and not self._is_ours():
                    return
                self._send(name, opened[name])
            gone = self._sent.keys() - {*opened, *others}
            outdated = [n for n in gone if is_own(n) and n.startswith(("checkpoints/", "media/"))]
            for name in outdated if self._is_ours() else ():
                with suppress(FileNotFoundError):
                    (self.url / name).unlink()
                del self._sent[name]
        finally:
            _close(opened)

    def _reopen_finished_run(self, opened: _Opened) -> None:
        """Or a lengthened run's new config would stand beside a summary that says `finished`."""
        if self._finished is not None:
            for name in (name for name in opened if name.startswith("checkpoints/finished-")):
                self._send(name, opened[name])
            (self.url / SUMMARY).write(json.dumps(self._finished | {"status": "running"}).encode())
            self._finished = self._sent[SUMMARY] = None

    def _other_files(self) -> list[str]:
        names = own_files(self.folder.path, ("media", "tensorboard", "code"))
        return [
            name for name in names if name != SUMMARY and (self.sends_code or not is_code(name))
        ]

    def _send_file(self, name: str) -> None:
        with (self.folder.path / name).open("rb") as file:
            self._send(name, file)

    def _send(self, name: str, file: Any) -> None:
        if file is None:  # it has been sent already
            return
        version = _version(os.fstat(file.fileno()))
        if self._sent.get(name) != version:
            (self.url / name).write(file if name.startswith("checkpoints") else file.read())
            self._sent[name] = version

    def _is_ours(self) -> bool:
        claim = read_claim(self.url)
        self.is_taken_over = claim is None or claim["attempt"] != self._attempt
        return not self.is_taken_over


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_mtime_ns, status.st_size


def _close(opened: _Opened | None) -> None:
    for file in filter(None, (opened or {}).values()):
        file.close()
