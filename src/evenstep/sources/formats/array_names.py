"""Finds which arrays of a folder or an `.npz` file are each split's inputs and labels."""

import re
import zipfile
from pathlib import Path
from typing import NamedTuple

from evenstep.errors import UserError, nearest
from evenstep.sources.advice import listed, setting
from evenstep.sources.decoding import is_clutter
from evenstep.sources.split_names import (
    SPLIT_NAMES,
    SplitSources,
    checked_splits,
    refuse_left_out,
    refuse_overlap,
    split_in,
    split_named,
)

_ROLES = {
    "x": ("x", "images", "image", "imgs", "inputs", "features", "data"),
    "y": ("y", "labels", "label", "targets", "target"),
}


class Stored(NamedTuple):
    """An `.npy` file, or one array of an `.npz` file."""

    path: Path
    member: str = ""


class Found(NamedTuple):
    splits: dict[str, list[Stored]]  # each one's inputs and labels
    columns: dict[str, Stored]  # more arrays with a value for each training record, by role
    notes: list[str]


def find_arrays(root: Path, splits: SplitSources | None, columns: dict[str, str | None]) -> Found:
    """What the keys mean. `columns` names the `split` and `group` arrays, or leaves them None."""
    arrays = _arrays(root)
    chosen = _by_name(root, arrays) if splits is None else checked_splits(splits)
    refuse_overlap(chosen)
    for split, names in chosen.items():
        if len(names) != 2:
            raise UserError(f"dataset.splits.{split} must be a list of two arrays: [x,y].")
        for name in (name for name in names if name not in arrays):
            raise UserError(
                f"dataset.splits names {name}, but {root} has no such array.\n"
                + nearest(name, arrays)
            )
    used = [name for names in chosen.values() for name in names]
    beside = {}
    for role, column in columns.items():
        if found := _beside(chosen["train"][0], column or role, arrays):
            beside[role] = found
        elif column is not None:
            raise UserError(
                f"dataset.{role}_column={column}, but {root} has no such array.\n"
                + nearest(column, arrays)
            )
    if splits is None:
        inputs = [name for name in arrays if name not in used and _is_input(arrays[name])]
        # Inputs without labels, as those of a competition's test set, are of no use here.
        refuse_left_out((n for n in inputs if split_in(n) not in (None, "test")), chosen)
    notes = []
    if splits is None and not all(re.fullmatch(r"\w+(\.npz/[xy]|_[xy]\.npy)", n) for n in used):
        shown = (f"{split} is {' and '.join(names)}" for split, names in chosen.items())
        notes.append(f"Arrays: {'; '.join(shown)}.")
    if others := [name for name in arrays if name not in (*used, *beside.values())]:
        notes.append(f"Arrays left out: {listed(others)} (see dataset.splits).")
    stored = {split: [arrays[name] for name in names] for split, names in chosen.items()}
    return Found(stored, {role: arrays[name] for role, name in beside.items()}, notes)


def _beside(inputs: str, name: str, arrays: dict[str, Stored]) -> str | None:
    """The array of that name, in the file of the inputs or in a file of its own."""
    known = (f"{inputs.rpartition('/')[0]}/{name}", name, f"{name}.npy")
    return next((each for each in known if each in arrays), None)


def _is_input(stored: Stored) -> bool:
    words = re.findall(r"[a-z]+", (stored.member or stored.path.stem).lower())
    return any(word in _ROLES["x"] for word in words)


def _arrays(root: Path) -> dict[str, Stored]:
    """Every array, by the name that `dataset.splits` has for it."""
    arrays = {}
    for path in [root] if root.is_file() else sorted(root.iterdir()):
        if is_clutter(path.name) or not path.is_file():
            continue
        if path.suffix == ".npy":
            arrays[path.name] = Stored(path)
        elif path.suffix == ".npz":
            try:
                with zipfile.ZipFile(path) as archive:
                    members = [name.removesuffix(".npy") for name in archive.namelist()]
            except (OSError, zipfile.BadZipFile) as error:
                if path == root or split_named(path.stem):
                    raise UserError(f"{path} cannot be read: {error}. Save it again.") from error
                arrays[path.name] = Stored(path)  # so that the plan lists it as left out
                continue
            prefix = "" if path == root else f"{path.name}/"
            arrays |= {prefix + member: Stored(path, member) for member in members}
    return arrays


def _by_name(root: Path, arrays: dict[str, Stored]) -> dict[str, list[str]]:
    is_one_file = len({stored.path for stored in arrays.values()}) == 1
    meanings = {name: _meaning(stored, is_one_file) for name, stored in arrays.items()}
    chosen: dict[str, list[str]] = {}
    for split, words in SPLIT_NAMES.items():
        found = []
        for role in _ROLES:
            plain = (
                name for word in words for name in (f"{word}_{role}.npy", f"{word}.npz/{role}")
            )
            first = [name for name in plain if name in arrays][:1]
            found.append(first or [name for name in arrays if meanings[name] == (split, role)])
        if all(len(names) == 1 for names in found):
            chosen[split] = [names[0] for names in found]
        elif split == "train" or (found[0] and found[1]):
            raise _unclear(root, split, list(arrays), found)
    return chosen


def _meaning(stored: Stored, is_one_file: bool) -> tuple[str | None, str | None]:
    """The split and the role that an array's name gives."""
    own = stored.member if stored.member not in ("", "arr_0") else stored.path.stem
    words = re.findall(r"[a-z0-9]+", own.lower())
    split = next(filter(None, map(split_named, words)), None)
    split = split or ("train" if is_one_file else split_named(stored.path.stem))
    rest = "_".join(word for word in words if not split_named(word))
    return split, next((role for role, known in _ROLES.items() if rest in known), None)


def _unclear(root: Path, split: str, names: list[str], found: list[list[str]]) -> UserError:
    if len(names) < 2:
        return UserError(
            f"dataset.root={root} has neither train.npz nor train_x.npy and train_y.npy.\n"
            "Save train.npz there with np.savez(path, x=inputs, y=labels)."
        )
    example = {}
    for each in SPLIT_NAMES:
        if len(own := [name for name in names if split_in(name) == each]) >= 2:
            example[each] = own[:2]
    example.setdefault("train", names[:2])
    if all(found):
        example[split] = [candidates[0] for candidates in found]
    return UserError(
        f"dataset.root={root} holds {listed(names, 12)}, and their names do not say which are "
        f"the {split} split's inputs and labels.\n"
        f"Name them in that order, as in {setting('dataset.splits', example)}."
    )
