"""Finds the tar shards of each split."""

import os
import re
from pathlib import Path

from braceexpand import braceexpand

from evenstep.errors import UserError
from evenstep.sources.advice import listed
from evenstep.sources.decoding import is_clutter
from evenstep.sources.roots import existing_root, glob_in
from evenstep.sources.split_names import (
    HELD_OUT,
    SplitSources,
    checked_splits,
    refuse_left_out,
    refuse_overlap,
    splits_of,
)
from evenstep.stores.url import check_url, is_url

_NAME_THEM = "Name each split's shards, as in 'dataset.splits={train:train-*.tar,val:val-*.tar}'."


def find_shards(
    root: str | None, splits: SplitSources | None
) -> tuple[Path, dict[str, list[Path]], list[str]]:
    """The path that `dataset.root` means, each split's shards, and notes for the plan."""
    if root is not None and re.search(r"[{*]", root) and not Path(root).expanduser().exists():
        start, pattern = Path.cwd(), root
        if is_url(root):
            url = check_url("dataset.root", root)
            start, pattern = existing_root(url.bucket, "shards"), url.key
        paths, deeper = _matches(start, pattern, "dataset.root"), []
        folder = paths[0].parent
        while any(path.parent.parts[: len(folder.parts)] != folder.parts for path in paths):
            folder = folder.parent
    else:
        folder = existing_root(root, "shards")
        paths = [folder] if folder.is_file() else _inside(folder, "*", "*/*")
        deeper = _inside(folder, "*/*/*.tar")
    if splits is None:
        tars = _by_name(folder, _plain_tars(paths))
    else:
        tars = {
            split: _plain_tars(
                [path for each in patterns for path in _matches(folder, each, "dataset.splits")]
            )
            for split, patterns in checked_splits(splits).items()
        }
        refuse_overlap(tars)
    if not tars.get("train"):
        found = [path for path in paths + deeper if path.suffix.lower() == ".tar"]
        hint = f" It has {_described(folder, found)}.\n{_NAME_THEM}" if found else ""
        raise UserError(f"dataset.root={folder} has no .tar files to train on.{hint}")
    used = {path for group in tars.values() for path in group}
    others = [path for path in paths + deeper if path.suffix.lower() == ".tar" and path not in used]
    if splits is None:
        example = {split: [*_families(folder, tars[split])] for split in tars}
        refuse_left_out(_families(folder, others), example)
    notes = []
    if splits is None and (len(tars) > 1 or len(_families(folder, tars["train"])) > 1):
        shown = (f"{split} is {_described(folder, tars[split])}" for split in sorted(tars))
        notes.append(f"Shards: {'; '.join(shown)}.")
    if others:
        notes.append(f"Shards left out: {_described(folder, others)} (see dataset.splits).")
    return folder, tars, notes


def _inside(folder: Path, *patterns: str) -> list[Path]:
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern))
    return [path for path in paths if not any(map(is_clutter, path.relative_to(folder).parts))]


def _matches(folder: Path, pattern: str, key: str) -> list[Path]:
    """The files that a pattern with braces and wildcards means, in the order of its braces."""
    try:
        names = braceexpand(str(Path(pattern).expanduser()))
    except ValueError as error:
        raise UserError(f"{key} has a brace with no partner in {pattern}. Add it.") from error
    found = []
    for name in names:
        hits = [name] if (folder / name).exists() else glob_in(folder, name)
        paths = [folder / hit for hit in hits]
        files = [f for p in paths for f in (_inside(p, "*", "*/*") if p.is_dir() else [p])]
        if not (shards := _plain_tars(files)):
            raise UserError(f"{key} names {folder / name}, which is no .tar file. Correct it.")
        found += shards
    return found


def _plain_tars(paths: list[Path]) -> list[Path]:
    for path in paths:
        if re.search(r"\.(tgz|tar\.(gz|bz2|xz|zst))$", path.name.lower()):
            raise UserError(
                f"{path} is compressed, so its records cannot be read at random.\n"
                "Unpack it to a plain .tar. The images in it are compressed already."
            )
    return [path for path in paths if path.suffix.lower() == ".tar"]


def _by_name(root: Path, paths: list[Path]) -> dict[str, list[Path]]:
    names = [os.path.relpath(path, root) for path in paths]
    tars: dict[str, list[Path]] = {}
    for path, split in zip(paths, splits_of(names, by_words=True), strict=True):
        if split != HELD_OUT:
            tars.setdefault(split or "train", []).append(path)
    return tars


def _families(root: Path, paths: list[Path]) -> dict[str, list[str]]:
    """The shards' names, grouped by what they are without their numbers."""
    families: dict[str, list[str]] = {}
    for path in paths:
        name = os.path.relpath(path, root)
        families.setdefault(re.sub(r"\d+", "*", name), []).append(name)
    return families


def _described(root: Path, paths: list[Path]) -> str:
    return listed(
        names[0] if len(names) == 1 else f"{pattern} ({len(names):,})"
        for pattern, names in _families(root, paths).items()
    )
