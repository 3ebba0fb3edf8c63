"""Tells which folders of an image folder are splits, and which are classes."""

import bisect
import os
from pathlib import Path

from evenstep.errors import UserError, nearest
from evenstep.sources.advice import listed, setting
from evenstep.sources.decoding import SUFFIXES, is_clutter
from evenstep.sources.split_names import (
    HELD_OUT,
    SPLITS,
    SplitSources,
    checked_splits,
    refuse_left_out,
    refuse_overlap,
    split_in,
    splits_of,
)

# Folders of these names hold a dataset's images, and are seldom one of its classes.
_CONTAINERS = ("images", "image", "imgs", "img", "jpegimages", "data", "dataset")


def is_image(name: str) -> bool:
    """Whether a file of this name is read as an image."""
    return name.lower().endswith(SUFFIXES) and not is_clutter(name)


def split_folders(root: Path, splits: SplitSources | None) -> tuple[dict[str, Path], list[str]]:
    """The folder of each split that `dataset.root` and `dataset.splits` mean, and notes."""
    if not root.is_dir():
        raise UserError(f"dataset.root={root} is a file, but it must be a folder.")
    folders = _children(root)
    chosen = _by_name(root, folders) if splits is None else _as_given(root, splits)
    if root in chosen.values():
        return chosen, []
    unlabelled = [
        chosen.pop(split)
        for split in ("val", "test")
        if splits is None and split in chosen and _lacks_labels(chosen[split], chosen["train"])
    ]
    unused = [p for p in folders if not any(each.is_relative_to(p) for each in chosen.values())]
    if splits is None:
        classes = {path.name for path in _children(chosen["train"])}
        labelled = [path for path in unused if classes & {each.name for each in _children(path)}]
        example = {split: path.name for split, path in chosen.items()}
        refuse_left_out((f"{path}/" for path in labelled), example)
    others = [f"{path.name}/{' (no class folders)' * (path in unlabelled)}" for path in unused]
    notes = []
    if splits is None and (others or any(path.name != split for split, path in chosen.items())):
        notes.append(f"Folders: {', '.join(f'{s} is {p.name}/' for s, p in chosen.items())}.")
    if others:
        notes.append(f"Folders left out: {listed(others, 8)} (see dataset.splits).")
    return chosen, notes


def annotations_of(folder: Path, training: Path) -> Path | None:
    """Tiny-ImageNet's table of labels for `folder`, whose images are in no class folders."""
    table = folder / f"{folder.name}_annotations.txt"
    is_flat = table.is_file() and [path.name for path in _children(folder)] == ["images"]
    return table if is_flat and not (training / "images").is_dir() else None


def check_are_classes(
    root: Path, folders: dict[str, Path], classes: list[str], subfolders: list[str]
) -> None:
    """Refuses training classes that are more likely splits, or a level above the classes.

    Args:
        root: The value of `dataset.root`.
        folders: The folder of each split.
        classes: The folders in the training split that hold images.
        subfolders: The paths of the folders below those that hold images.
    """
    train = folders["train"]
    nested = [name for name in classes if _count_under(name, subfolders) > 1]
    as_splits = {name: split for name in classes if (split := split_in(name))}
    are_all_splits = len(as_splits) == len(classes) > 1 and len(set(as_splits.values())) > 1
    containers = [name for name in nested if len(classes) == 1 or name.lower() in _CONTAINERS]
    # Among many classes, names such as `bullet_train` and `test_tube` are chance.
    if are_all_splits or (as_splits.keys() & set(nested) and 2 * len(as_splits) >= len(classes)):
        lower = {("val" if s == HELD_OUT else s): train / n for n, s in reversed(as_splits.items())}
        lower.setdefault("train", train / next((n for n in nested if n not in as_splits), ""))
        if not nested or lower["train"] == train:
            advice = "Put the training images in train/CLASS/, or list them for dataset=manifest"
        else:
            advice = f"Set {_splits_setting(root, folders | lower)}"
    elif containers and train == root:
        advice = f"Set {setting('dataset.root', _innermost(train / containers[0]))}"
    elif containers:
        advice = f"Set {_splits_setting(root, folders | {'train': train / containers[0]})}"
    else:
        return
    below = f", with {listed(subfolders)} below" if subfolders else ""
    raise UserError(
        f"the folders in {train} do not look like classes: {listed(classes, 8)}{below}.\n"
        f"{advice}. If they are the classes, set dataset.top_level_classes=true."
    )


def _count_under(name: str, subfolders: list[str]) -> int:
    start = bisect.bisect_left(subfolders, f"{name}/")
    return bisect.bisect_left(subfolders, f"{name}0") - start  # "0" follows "/"


def _splits_setting(root: Path, folders: dict[str, Path]) -> str:
    inner = {split: _innermost(folder) for split, folder in sorted(folders.items())}
    labelled = {s: os.path.relpath(path, root) for s, path in inner.items() if _children(path)}
    return setting("dataset.splits", labelled)


def _innermost(folder: Path) -> Path:
    """Skips folders that only wrap another, as unpacking an archive leaves them."""
    while len(inside := _children(folder)) == 1 and _children(inside[0]):
        if inside[0].is_symlink():  # it may lead back up
            return inside[0]
        folder = inside[0]
    return folder


def _children(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            return sorted(Path(e) for e in entries if e.is_dir() and not is_clutter(e.name))
    except OSError as error:
        raise UserError(f"{folder} cannot be listed: {error.strerror}.") from error


def _by_name(root: Path, folders: list[Path]) -> dict[str, Path]:
    found = splits_of([path.name for path in folders], by_words=False)
    splits = {split: path for split, path in zip(found, folders, strict=True) if split in SPLITS}
    # `train` can be a class name (the vehicle): it is if it holds images and has class siblings.
    is_class = (
        "train" in splits
        and len(folders) > len(splits) == 1
        and any(is_image(path.name) for path in splits["train"].iterdir())
    )
    return splits if "train" in splits and not is_class else {"train": root}


def _as_given(root: Path, splits: SplitSources) -> dict[str, Path]:
    folders = {}
    for split, names in checked_splits(splits).items():
        if len(names) > 1:
            raise UserError(f"dataset.splits.{split} names several folders. Name one.")
        folders[split] = root / Path(names[0]).expanduser()
        if not folders[split].is_dir():
            raise UserError(
                f"dataset.splits.{split}={names[0]}, which is no folder in {root}.\n"
                + nearest(names[0], (path.name for path in _children(root)))
            )
    refuse_overlap({split: [folder.resolve()] for split, folder in folders.items()})
    for split, folder in folders.items():
        if split != "train" and folder.is_relative_to(folders["train"]):
            raise UserError(
                f"dataset.splits.{split} is inside the folder of train. Move it beside that folder."
            )
    return folders


def _lacks_labels(folder: Path, training: Path) -> bool:
    """Whether a split's images lie in no class folder, as those of a competition's test set do."""
    names = [path.name for path in _children(folder)]
    is_flat = not names or (names == ["images"] and not (training / "images").is_dir())
    return is_flat and annotations_of(folder, training) is None
