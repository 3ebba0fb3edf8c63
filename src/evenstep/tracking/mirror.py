"""`checkpoint.remote`: a copy of the run's folder in an object store.

Its `mirror.json` names the run and the attempt that may write there. Files go up in an order that
leaves a run that can be resumed at every moment: metrics, shards, `best.pt`, `last.pt`, summary.
"""

import json
import os
import shutil
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from evenstep.errors import UserError
from evenstep.storage import require_format
from evenstep.stores.client import StoreError
from evenstep.stores.url import Stamp, Url
from evenstep.tracking.run_folder import RunFolder

FORMAT = 1
CLAIM, SUMMARY = "mirror.json", "summary.json"
UNFINISHED = ".downloading"  # in a folder into which a mirror is being copied
_FOLDERS = ("checkpoints", "media", "tensorboard")

_Opened = dict[str, IO[bytes]]  # by name in the run's folder


def read_claim(url: Url) -> dict[str, Any] | None:
    try:
        claim = json.loads((url / CLAIM).read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        claim = None
    require_format(url / CLAIM, claim, FORMAT)
    return claim


def mirrored_files(url: Url) -> dict[str, Stamp]:
    """Other folders under the URL are not the run's: they may be the jobs of a sweep."""
    folders, files = url.children()
    for folder in folders:
        files |= folder.files() if folder.name in _FOLDERS else {}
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

    def __init__(self, url: Url, folder: RunFolder, info: Callable[[str], None]) -> None:
        self.url, self.folder, self.info = url, folder, info
        self.is_taken_over = False
        self._attempt = uuid.uuid4().hex
        self._sent: dict[str, Any] = {}  # what each object is a copy of, or None if not known
        self._lock = threading.Lock()
        self._next: _Opened | None = None
        self._thread: threading.Thread | None = None

    def restore(self) -> None:
        """Replaces the folder's run with the mirror's."""
        (unfinished := self.folder.path / UNFINISHED).touch()
        names = list(mirrored_files(self.url))
        for name in _FOLDERS:
            shutil.rmtree(self.folder.path / name, ignore_errors=True)
        download(self.url, self.folder.path, names)
        self._sent = {name: _version((self.folder.path / name).stat()) for name in names}
        unfinished.unlink()

    def claim(self, run_id: str, config: dict[str, Any], links: dict[str, str]) -> None:
        """From now on, an earlier attempt that is still alive may not write there."""
        before = read_claim(self.url)
        mine = {"format": FORMAT, "id": run_id, "attempt": self._attempt}
        content = json.dumps(mine | {"config": config, "links": links}, indent=2).encode()
        if before is None or before["id"] == run_id:
            with suppress(FileExistsError):  # which may be our own, if a reply was lost
                (self.url / CLAIM).write(content, only_if_new=before is None)
        if not self._is_ours():
            raise UserError(
                f"another run has just taken {self.url}.\nUse another checkpoint.remote."
            )
        self._sent = dict.fromkeys(mirrored_files(self.url)) | self._sent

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
        if thread is not None:
            thread.join()
        try:
            self._upload(self._open(checkpoints))
        except StoreError as error:
            raise UserError(
                f"{self.folder} is saved, but its mirror is behind: {error}\n"
                "Then run the same command again, which uploads what is missing."
            ) from error
        self.check_is_ours()

    def _open(self, checkpoints: list[Path]) -> _Opened:
        paths = [*checkpoints, *filter(Path.exists, [self.folder.path / SUMMARY])]
        return {str(path.relative_to(self.folder.path)): path.open("rb") for path in paths}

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
            others = self._other_files()
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(self._send_file, others))
                shards = [name for name in opened if name.endswith(".safetensors")]
                list(pool.map(self._send, shards, map(opened.get, shards)))
            for name in (name for name in opened if name not in shards):
                if name.endswith(".pt") and not self._is_ours():
                    return
                self._send(name, opened[name])
            for name in [*self._sent.keys() - {*opened, *others}] if self._is_ours() else ():
                with suppress(FileNotFoundError):
                    (self.url / name).unlink()
                del self._sent[name]
        finally:
            _close(opened)

    def _other_files(self) -> list[str]:
        top = self.folder.path
        paths = [*top.iterdir(), *(p for name in _FOLDERS[1:] for p in (top / name).rglob("*"))]
        names = (str(p.relative_to(top)) for p in paths if p.is_file() and p.name[0] != ".")
        return [name for name in names if name not in (SUMMARY, CLAIM)]

    def _send_file(self, name: str) -> None:
        with (self.folder.path / name).open("rb") as file:
            self._send(name, file)

    def _send(self, name: str, file: Any) -> None:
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
    for file in (opened or {}).values():
        file.close()
