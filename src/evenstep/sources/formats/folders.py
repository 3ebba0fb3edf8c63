"""`dataset=image_folder`: a folder for each class."""

import os
import unicodedata
from pathlib import Path

import numpy as np

from evenstep.errors import UserError
from evenstep.sources.decoding import SUFFIXES, is_clutter
from evenstep.sources.image_files import ImageFiles, existing_root, labels_as_targets, split_named
from evenstep.sources.index import Index, Texts, cached, pack


def image_folder(
    root: str | None,
    split: str = "train",
    classes: list[str] | None = None,
    skip_unreadable: bool = False,
) -> ImageFiles | None:
    """One split of a dataset with a folder per class, or None if that split does not exist.

    Args:
        root: Holds `train/`, `val/` and `test/`, or directly the training set's class folders.
        split: `train`, `val` or `test`.
        classes: The class names in label order. None takes them from the training split.
        skip_unreadable: Leave out images that cannot be decoded, instead of failing on them.
    """
    folders = split_folders(existing_root(root, "image_folder"))
    if split not in folders:
        return None
    index = _index(folders[split])
    if classes is None:
        classes = list(
            Texts((index if split == "train" else _index(folders["train"]))["label_names"])
        )
    targets = labels_as_targets(index, classes, folders[split])
    dataset = ImageFiles(folders[split], Texts(index["names"]), targets, classes)
    if len(others := Texts(index["others"])):
        dataset.plan_notes.append(
            f"{len(others):,} image(s) in {folders[split]} are left out, being in no class folder "
            f"or in a format that is not read, such as {others[0]}."
        )
    if skip_unreadable:
        dataset.skip_unreadable()
    return dataset


def split_folders(root: Path) -> dict[str, Path]:
    if not root.is_dir():
        raise UserError(f"dataset.root={root} is a file, but it must be a folder.")
    folders = sorted(path for path in root.iterdir() if path.is_dir() and not is_clutter(path.name))
    splits = {split: path for path in folders if (split := split_named(path.name))}
    # `train` can be a class name (the vehicle): it is if it holds images and has class siblings.
    is_class = (
        "train" in splits and len(folders) > len(splits) == 1 and _holds_images(splits["train"])
    )
    return splits if "train" in splits and not is_class else {"train": root}


def _holds_images(folder: Path) -> bool:
    return any(_is_image(path.name) for path in folder.iterdir())


def _is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and not is_clutter(name)


def _index(folder: Path) -> Index:
    index = cached("folder", str(folder), lambda: _scan(folder))
    if not len(index["labels"]):
        raise UserError(
            f"dataset.root has no images in class folders under {folder}.\n"
            "Lay them out as CLASS/image.jpg, or as train/CLASS/image.jpg and val/CLASS/image.jpg."
        )
    return index


def _scan(folder: Path) -> tuple[Index, list[str]]:
    by_class: dict[str, list[str]] = {}
    others, walked = [], []

    def refuse(error: OSError) -> None:
        raise UserError(f"{error.filename} cannot be listed: {error.strerror}.")

    for parent, children, files in os.walk(folder, onerror=refuse, followlinks=True):
        walked.append(parent)
        here = Path(parent)
        # Skip symlinks to a parent folder, which would loop forever.
        above = {each.resolve() for each in (here, *here.parents)} if children else set()
        children[:] = [
            name
            for name in children
            if not is_clutter(name) and (here / name).resolve() not in above
        ]
        parts = here.relative_to(folder).parts
        prefix = "".join(f"{part}/" for part in parts)
        images = [prefix + name for name in files if _is_image(name)]
        others += [prefix + name for name in files if name.lower().endswith((".heic", ".heif"))]
        if not parts:
            others += images
        elif images:  # NFC, since macOS may store accented letters decomposed
            by_class.setdefault(unicodedata.normalize("NFC", parts[0]), []).extend(images)
    classes = sorted(by_class)
    index = {
        "names": pack(name for label in classes for name in sorted(by_class[label])),
        "labels": np.repeat(np.arange(len(classes)), [len(by_class[label]) for label in classes]),
        "label_names": pack(classes),
        "others": pack(sorted(others)),
    }
    return index, walked
