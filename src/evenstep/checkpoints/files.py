"""A run's `checkpoints/` folder. Whatever happens during a save, the earlier files stay whole."""

import pickle
import shutil
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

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


class Roles(NamedTuple):
    """The names under which a step is saved."""

    best: bool = False
    last: bool = True
    kept: bool = False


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
    """`last.pt`, `best.pt`, `keep - 1` earlier ones as `step-N.pt`, and any `kept-step-N.pt`."""

    def __init__(self, run_folder: Path, keep: int = 2, last_step: int | None = None) -> None:
        self.folder, self.keep = run_folder / "checkpoints", keep
        self.last, self.best = self.folder / "last.pt", self.folder / "best.pt"
        self.last_step = last_step  # of `last.pt`, if it is known to be intact

    def named(self, name: str) -> Path:
        """`last`, `best`, another file's name, or any file's absolute path."""
        if Path(name).is_absolute() and Path(name).is_file():
            return Path(name)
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

    def save(self, state: dict[str, Any], roles: Roles) -> None:
        """A step that has several roles is written once."""
        if roles.last and self.keep > 1 and self.last_step not in (None, state["step"]):
            self.preserve_last(f"step-{self.last_step}.pt")
        # In this order, `last.pt` never refers to a `best.pt` that was not written.
        kept = self.folder / f"kept-step-{state['step']}.pt"
        wanted = {self.best: roles.best, kept: roles.kept, self.last: roles.last}
        first, *others = (path for path, is_wanted in wanted.items() if is_wanted)
        self._write(first, state)
        for path in others:
            link(first, path)
        if roles.last:
            self.last_step = state["step"]
            for path in self._earlier()[self.keep - 1 :]:
                path.unlink()

    def save_start_model(self, state: dict[str, Any]) -> None:
        self._write(self.folder / start_model.FILE, state)

    def preserve_last(self, name: str) -> None:
        """Gives `last.pt` a second name, under which it outlives the next save."""
        link(self.last, self.folder / name)

    def kept(self) -> dict[int, Path]:
        """Those of `checkpoint.keep_every`, by step."""
        return self.numbered("kept-step")

    def lasting(self) -> list[Path]:
        return [*self.folder.glob("finished-*.pt"), *self.kept().values()]

    def numbered(self, prefix: str) -> dict[int, Path]:
        """The files named `PREFIX-N.pt`, by rising N."""
        texts = {path.stem[len(prefix) + 1 :]: path for path in self.folder.glob(f"{prefix}-*.pt")}
        return dict(sorted((int(text), path) for text, path in texts.items() if text.isdecimal()))

    def adopt(self, path: Path, name: str) -> None:
        """Takes another run's checkpoint, with the files that it needs, as hard links."""
        theirs = Checkpoints(path.parent.parent)
        shards = theirs._shards_of(path)
        for file in [*theirs.folder.glob(start_model.FILE), *(shards.glob("*") if shards else ())]:
            own = self.folder / file.relative_to(theirs.folder)
            own.parent.mkdir(parents=True, exist_ok=True)
            link(file, own)
        self.folder.mkdir(exist_ok=True)
        link(path, self.folder / name)

    def files_to_mirror(self) -> list[Path]:
        """Each after those that it refers to. The earlier checkpoints stay on this disk."""
        paths = [*self.lasting(), *filter(Path.exists, (self.best, self.last))]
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
        others = [*self._earlier(), *self.kept().values()]
        paths = [path for path in (self.last, self.best, *others) if path.exists()]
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
        return list(reversed(self.numbered("step").values()))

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
