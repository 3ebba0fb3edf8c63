"""`dataset=image_folder`: a folder for each class."""

import os
from collections import Counter
from pathlib import Path

import numpy as np

from evenstep.errors import UserError
from evenstep.refusals import refuse
from evenstep.sources.advice import listed
from evenstep.sources.decoding import is_clutter, is_unread_image, refuse_unread_images
from evenstep.sources.formats.folder_layout import (
    annotations_of,
    check_are_classes,
    is_image,
    split_folders,
)
from evenstep.sources.formats.manifests import manifest
from evenstep.sources.formats.tables import canonical
from evenstep.sources.image_files import ImageFiles, labels_as_targets
from evenstep.sources.index import Index, Texts, cached, pack
from evenstep.sources.roots import existing_root
from evenstep.sources.split_names import SplitSources

_MOST_LOOSE_IMAGES = 3  # beside the class folders, such as a preview


def image_folder(
    root: str | None,
    split: str = "train",
    classes: list[str] | None = None,
    skip_unreadable: bool = False,
    *,
    splits: SplitSources | None = None,
    top_level_classes: bool | None = None,
) -> ImageFiles | None:
    """One split of a dataset with a folder per class, or None if that split does not exist.

    Args:
        root: Holds `train/`, `val/` and `test/`, or directly the training set's class folders.
        split: `train`, `val` or `test`.
        classes: The class names in label order. None takes them from the training split.
        skip_unreadable: Leave out images that cannot be decoded, instead of failing on them.
        splits: Each split's folder, relative to `root`. None goes by the folders' names.
        top_level_classes: True takes a split's folders as its classes, even if they look like
            splits or like a level above the classes.
    """
    top = existing_root(root, "image_folder")
    folders, notes = split_folders(top, splits)
    if split not in folders:
        return None
    folder = folders[split]
    if classes is None:
        training = _index(folders["train"], skip_unreadable)
        classes = list(Texts(training["label_names"]))
        if not top_level_classes:
            check_are_classes(top, folders, classes, list(Texts(training["subfolders"])))
    else:
        training = None
    if split != "train" and (table := annotations_of(folder, folders["train"])):
        header = ["path", "label", "left", "top", "right", "bottom"]
        dataset = manifest(
            str(table), "train", None, classes, skip_unreadable, header=header, image_dir="images"
        )
        assert dataset is not None  # a manifest always has a `train` split
        dataset.plan_notes = [
            f"The labels of {split} are from {table.name}.",
            *(note for note in dataset.plan_notes if not note.startswith("Columns")),
        ]
        return dataset
    index = (
        training if training is not None and split == "train" else _index(folder, skip_unreadable)
    )
    targets = labels_as_targets(index, classes, folder)
    dataset = ImageFiles(folder, Texts(index["names"]), targets, classes)
    dataset.plan_notes += _left_out(index, folder)
    if split == "train":
        dataset.plan_notes += notes if top_level_classes else notes + _doubts(index, classes)
    if skip_unreadable:
        dataset.skip_unreadable()
    return dataset


def _left_out(index: Index, folder: Path) -> list[str]:
    notes = []
    if others := list(Texts(index["others"])):
        kinds = Counter(Path(name).suffix.lower() or "with no extension" for name in others)
        counts = listed(f"{count:,} {kind}" for kind, count in kinds.most_common())
        notes.append(
            f"Files left out of {folder}, being in no class folder or in a format that is not "
            f"read: {counts}, such as {others[0]}."
        )
    if empty := list(Texts(index["empty"])):
        notes.append(f"Folders left out of {folder}, having no images: {listed(empty)}.")
    return notes


def _doubts(index: Index, classes: list[str]) -> list[str]:
    notes = [f"There is only one class, {classes[0]}."] if len(classes) == 1 else []
    # One subfolder in each class, such as `images/`, leaves no doubt about the classes.
    if len(subfolders := Texts(index["subfolders"])) > len({n.split("/")[0] for n in subfolders}):
        notes.append(
            f"{len(subfolders):,} subfolders, such as {subfolders[0]}, count as the class of their "
            "top folder. If they are the classes, point dataset.root or dataset.splits lower."
        )
    return notes


def _is_other_file(name: str) -> bool:
    return not (is_image(name) or is_clutter(name) or name.lower() in ("thumbs.db", "desktop.ini"))


def _index(folder: Path, skip_unreadable: bool) -> Index:
    index = cached("folder", str(folder), lambda: _scan(folder))
    others = list(Texts(index["others"]))
    if not skip_unreadable:
        refuse_unread_images(folder, others)
    if not len(index["labels"]):
        raise UserError(
            f"dataset.root has no images in class folders under {folder}.\n"
            "Lay them out as CLASS/image.jpg, or as train/CLASS/image.jpg and val/CLASS/image.jpg. "
            "If a table holds their labels, use dataset=manifest."
        )
    if len(loose := list(filter(is_image, others))) > _MOST_LOOSE_IMAGES:
        refuse(
            "files",
            f"{len(loose):,} images in {folder} are in no class folder, such as {loose[0]}, and "
            "would be left out.\nMove each into the folder of its class.",
        )
    return index


def _scan(folder: Path) -> tuple[Index, list[str]]:
    by_class: dict[str, list[str]] = {}
    others, walked, tops, subfolders = [], [], [], []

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
        images = [prefix + name for name in files if is_image(name)]
        others += [prefix + name for name in files if parts and _is_other_file(name)]
        if len(parts) == 1:
            tops.append(parts[0])
        elif parts and images:
            subfolders.append(prefix)
        if not parts:
            others += images + list(filter(is_unread_image, files))
        elif images:
            by_class.setdefault(canonical(parts[0]), []).extend(images)
    classes = sorted(by_class)
    index = {
        "names": pack(name for label in classes for name in sorted(by_class[label])),
        "labels": np.repeat(np.arange(len(classes)), [len(by_class[label]) for label in classes]),
        "label_names": pack(classes),
        "others": pack(sorted(others)),
        "subfolders": pack(sorted(subfolders)),
        "empty": pack(sorted(name for name in tops if canonical(name) not in by_class)),
    }
    return index, walked
