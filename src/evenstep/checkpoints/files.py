"""A run's `checkpoints/` folder. Whatever happens during a save, the earlier files stay whole."""

import pickle
import shutil
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import torch

from evenstep.checkpoints import start_model
from evenstep.checkpoints.shard_files import ShardFolder
from evenstep.checkpoints.state import Checkpoint
from evenstep.errors import UserError, nearest
from evenstep.migrate import updated_checkpoint
from evenstep.serialization import load, with_numpy, without_numpy
from evenstep.storage import link, replacing, require_format

FORMAT = 3
WEIGHTS = ("model", "ema", "task")  # the keys of state dicts of modules
SHARDS = "shards"  # the folder that has a folder of shards for each save under FSDP


class DamagedCheckpoint(UserError):
    pass


def read_checkpoint(path: Path, verify: bool = True, only_weights: bool = False) -> Checkpoint:
    """Its tensors are mapped from the file, or else `Stored`. `in_memory` reads both kinds.

    With `only_weights`, a file that holds all the weights needs no shards.
    """
    state = updated_checkpoint(_read_file(path, verify))
    state = with_numpy(state, state.pop("numpy"))
    if state.get("has_start_model"):
        if (beside := path.parent / start_model.FILE).exists():
            stored = _read_file(beside, verify)
            for key in ("task", "task_left_out"):
                state[key] |= stored[key]
        elif verify:
            raise DamagedCheckpoint(f"{path} needs {beside}, which is missing.")
    if (shards := state["shards"]) is None:
        return cast(Checkpoint, state)
    folder = ShardFolder(path.parent / SHARDS / Path(shards["folder"]).name)
    is_needed = not only_weights or any(at[0] in WEIGHTS for at, *_ in shards["tensors"])
    if verify and is_needed and (damaged := folder.first_damaged(shards["files"])):
        raise DamagedCheckpoint(f"{path} needs {damaged}, which is missing or damaged.")
    return cast(Checkpoint, folder.attach(state))


def _read_file(path: Path, verify: bool) -> dict[str, Any]:
    try:
        if verify:  # torch.load does not look at the checksums
            with zipfile.ZipFile(path) as archive:
                if archive.testzip() is not None:
                    raise ValueError("a checksum does not match")
        state = load(path, map_location="cpu", mmap=True)
    except FileNotFoundError as error:
        raise UserError(f"{path} does not exist.") from error
    except pickle.UnpicklingError as error:
        raise DamagedCheckpoint(_unpickling_message(path)) from error
    except Exception as error:  # a flipped bit can surface as nearly anything
        raise DamagedCheckpoint(f"{path} is damaged.") from error
    require_format(path, state, FORMAT)
    return state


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

    def __init__(self, run_folder: Path, keep: int = 2, last_step: int | None = None) -> None:
        self.folder, self.keep = run_folder / "checkpoints", keep
        self.last, self.best = self.folder / "last.pt", self.folder / "best.pt"
        self.last_step = last_step  # of `last.pt`, if it is known to be intact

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

    def readable(self) -> dict[Path, Checkpoint]:
        """In the order of their steps. Their checksums are not verified."""
        found = {}
        for path in sorted(self.folder.glob("*.pt")):
            with suppress(DamagedCheckpoint):
                found[path] = read_checkpoint(path, verify=False)
        return dict(sorted(found.items(), key=lambda each: each[1]["step"]))

    def fingerprints(self) -> dict[str, Any]:
        """What the latest says of the run's data and its order. Empty if there is none."""
        states = list(self.readable().values())
        return states[-1]["stream"] | states[-1]["data"] if states else {}

    def save(self, state: dict[str, Any], as_best: bool, as_last: bool) -> None:
        """A step that is both is written once."""
        if as_last and self.keep > 1 and self.last_step not in (None, state["step"]):
            self.preserve_last(f"step-{self.last_step}.pt")
        # In this order, `last.pt` never refers to a `best.pt` that was not written.
        self._write(self.best if as_best else self.last, state)
        if as_best and as_last:
            link(self.best, self.last)
        if as_last:
            self.last_step = state["step"]
            for path in self._earlier()[self.keep - 1 :]:
                path.unlink()

    def save_start_model(self, state: dict[str, Any]) -> None:
        self._write(self.folder / start_model.FILE, state)

    def preserve_last(self, name: str) -> None:
        """Gives `last.pt` a second name, under which it outlives the next save."""
        link(self.last, self.folder / name)

    def files_to_mirror(self) -> list[Path]:
        """Each after those that it refers to. The earlier checkpoints stay on this disk."""
        paths = [*self.folder.glob("finished-*.pt"), *filter(Path.exists, (self.best, self.last))]
        folders = dict.fromkeys(filter(None, map(self._shards_of, paths)))
        shards = (path for folder in folders for path in sorted(folder.glob("*")))
        return [*self.folder.glob(start_model.FILE), *shards, *paths]

    def remove_unused_shards(self) -> None:
        """Call it only while no save is under way."""
        if folders := set((self.folder / SHARDS).glob("step-[0-9]*-????????")):
            for folder in folders - set(map(self._shards_of, self.folder.glob("*.pt"))):
                shutil.rmtree(folder, ignore_errors=True)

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

    def _earlier(self) -> list[Path]:
        paths = [path for path in self.folder.glob("step-*.pt") if path.stem[5:].isdigit()]
        return sorted(paths, key=lambda path: -int(path.stem[5:]))

    def _shards_of(self, path: Path) -> Path | None:
        with suppress(DamagedCheckpoint):
            if (self.folder / SHARDS).exists() and (own := read_checkpoint(path, False)["shards"]):
                return self.folder / SHARDS / own["folder"]
        return None

    def _write(self, path: Path, state: dict[str, Any]) -> None:
        plain, numpy_entries = without_numpy(state)
        self.folder.mkdir(exist_ok=True)
        try:
            with replacing(path) as file:
                torch.save({"format": FORMAT, **plain, "numpy": numpy_entries}, file)
        except RuntimeError as error:  # how torch reports the file's own error
            raise OSError(str(error.__context__ or error)) from error
