"""A run's `checkpoints/` folder. Whatever happens during a save, the earlier files stay whole."""

import hashlib
import os
import pickle
import shutil
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from evenstep.containers import map_tensors
from evenstep.errors import UserError, nearest
from evenstep.serialization import load, with_numpy, without_numpy
from evenstep.storage import replacing, require_format

FORMAT = 2
# What format 2 added, as a format 1 checkpoint would have it.
_ADDED_IN_2: dict[str, Any] = {
    "numpy": [],
    "buffers": {},
    "optimizer_layout": None,
    "train_weights": None,
    "overflow": None,
    "data": {},
    "added_peaks": [0, []],
    "optimizers": {},
    "phases": {},
    "frozen": None,
    "in_eval": None,
    "callbacks": {},
    "weights_hash": None,
    "left_out": {},
    "stopped": False,
    "plateau": [],
}


def weights_hash(weights: Mapping[str, Any]) -> str:
    """The first 16 digits of a SHA-256 over each tensor's name, dtype, shape and bytes."""
    digest = hashlib.sha256()
    for name, value in sorted(weights.items()):
        if isinstance(value, torch.Tensor):
            digest.update(f"{name} {value.dtype} {list(value.shape)}".encode())
            dense = value.dequantize() if value.is_quantized else value.to_dense()
            digest.update(dense.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def on_host(state: dict[str, Any]) -> dict[str, Any]:
    """So that a checkpoint loads where there is no GPU. Tied weights stay one tensor."""
    moved: dict[Any, torch.Tensor] = {}

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cpu or tensor.layout != torch.strided:
            return tensor.cpu()
        key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if key not in moved:
            moved[key] = tensor.cpu()
        return moved[key]

    return map_tensors(state, move)


class DamagedCheckpoint(UserError):
    pass


def read_checkpoint(path: Path, verify: bool = True) -> dict[str, Any]:
    try:
        if verify:  # torch.load does not look at the checksums
            with zipfile.ZipFile(path) as archive:
                if archive.testzip() is not None:
                    raise ValueError("a checksum does not match")
        state = load(path, map_location="cpu", mmap=not verify)
    except FileNotFoundError as error:
        raise UserError(f"{path} does not exist.") from error
    except pickle.UnpicklingError as error:
        raise DamagedCheckpoint(_unpickling_message(path)) from error
    except Exception as error:  # a flipped bit can surface as nearly anything
        raise DamagedCheckpoint(f"{path} is damaged.") from error
    require_format(path, state, FORMAT)
    state = _ADDED_IN_2 | state
    return with_numpy(state, state.pop("numpy"))


def _unpickling_message(path: Path) -> str:
    with suppress(Exception):
        if names := torch.serialization.get_unsafe_globals_in_checkpoint(path):
            return (
                f"{path} holds {', '.join(sorted(names))}, which weights_only=True refuses. If you "
                "trust them, call torch.serialization.add_safe_globals in your model's module."
            )
    return f"{path} is damaged."


class Checkpoints:
    """`last.pt`, `best.pt`, and `keep - 1` earlier checkpoints named `step-N.pt`."""

    def __init__(self, run_folder: Path, keep: int = 2) -> None:
        self.folder, self.keep = run_folder / "checkpoints", keep
        self.last, self.best = self.folder / "last.pt", self.folder / "best.pt"
        self.last_step: int | None = None  # of `last.pt`, if it is known to be intact

    def named(self, name: str) -> Path:
        """`last`, `best`, or another file's name."""
        path = self.folder / (name if name.endswith(".pt") else f"{name}.pt")
        if not path.is_file():
            known = [each.stem for each in self.folder.glob("*.pt")]
            advice = nearest(name, known) if known else "The run has saved none yet."
            raise UserError(f"there is no checkpoint {path}. {advice}")
        return path

    def named_or_best(self, name: str | None) -> Path:
        """With no name, `best.pt` if there is one, and else `last.pt`."""
        return self.named(name or ("best" if self.best.exists() else "last"))

    def save_best(self, state: dict[str, Any]) -> None:
        self._write(self.best, state)

    def save_last(self, state: dict[str, Any]) -> None:
        if self.keep > 1 and self.last_step not in (None, state["step"]):
            self.preserve_last(f"step-{self.last_step}.pt")
        self._write(self.last, state)
        self.last_step = state["step"]
        for path in self._earlier()[self.keep - 1 :]:
            path.unlink()

    def preserve_last(self, name: str) -> None:
        """Gives `last.pt` a second name, under which it outlives the next save."""
        (copy := self.folder / name).unlink(missing_ok=True)
        try:
            os.link(self.last, copy)
        except OSError:  # a file system without hard links
            with self.last.open("rb") as source, replacing(copy) as target:
                shutil.copyfileobj(source, target)

    def newest_intact(self, info: Callable[[str], None]) -> Path | None:
        """The checkpoint to resume from, or None if there has never been one."""
        paths = [path for path in (self.last, self.best, *self._earlier()) if path.exists()]
        steps, damage = {}, []
        for path in paths:
            try:
                steps[path] = read_checkpoint(path, verify=False)["step"]
            except DamagedCheckpoint as error:
                damage.append(str(error))
        for path in sorted(steps, key=steps.__getitem__, reverse=True):
            try:
                read_checkpoint(path)
            except DamagedCheckpoint as error:
                damage.append(str(error))
                continue
            for message in damage:
                info(f"{message} Falling back to {path.name}, of step {steps[path]}.")
            self.last_step = steps[path] if path == self.last else None
            return path
        if damage:
            raise UserError("\n".join([*damage, "To start afresh, use another hydra.run.dir."]))
        return None

    def remove_partial_files(self) -> None:
        for path in self.folder.glob(".*.partial"):
            path.unlink()

    def _earlier(self) -> list[Path]:
        paths = [path for path in self.folder.glob("step-*.pt") if path.stem[5:].isdigit()]
        return sorted(paths, key=lambda path: -int(path.stem[5:]))

    def _write(self, path: Path, state: dict[str, Any]) -> None:
        plain, numpy_entries = without_numpy(state)
        try:
            self.folder.mkdir(exist_ok=True)
            with replacing(path) as file:
                torch.save({"format": FORMAT, **plain, "numpy": numpy_entries}, file)
        except (OSError, RuntimeError) as error:
            cause = error if isinstance(error, OSError) else error.__context__ or error
            raise UserError(
                f"{path} could not be written: {cause}\n"
                "The checkpoint before it is whole. Make room on the disk, and resume."
            ) from error
