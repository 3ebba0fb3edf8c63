"""Data without labels, in the form that a run's training set had. Its targets are zeros."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from evenstep.errors import UserError
from evenstep.sources.arrays import ArrayDataset, unit_range
from evenstep.sources.decoding import decode, is_clutter, refuse_unread_images
from evenstep.sources.formats.folder_layout import is_image
from evenstep.sources.formats.npy import load_array
from evenstep.sources.image_files import ImageFiles, Target
from evenstep.sources.images import image_tensor
from evenstep.sources.index import Texts, pack
from evenstep.sources.kinds import unwrapped

# `shape` is of one input, and None for photos of any size. `target` is a float target's shape.
Inputs = dict[str, Any]


def describe_inputs(dataset: Any) -> Inputs | None:
    """None for a dataset of the user's own, which only reading a record would tell."""
    source = unwrapped(dataset)[0]
    getter = getattr(type(source), "__getitem__", None)
    if getter not in (ArrayDataset.__getitem__, ImageFiles.__getitem__):
        return None
    target = list(source.targets.shape[1:]) if source.targets.dtype.kind == "f" else None
    if isinstance(source, ImageFiles):
        return {"images": True, "shape": None, "dtype": "uint8", "target": target}
    own = {"shape": list(source.x.shape[1:]), "dtype": source.x.dtype.name}
    return {"images": source.holds_images, **own, "target": target}


def describe_item(item: Any) -> Inputs | None:
    """For an (image, class) pair whose image is still as it was decoded, and else None."""
    if not (isinstance(item, tuple | list) and len(item) == 2 and np.ndim(item[1]) == 0):
        return None
    if not (isinstance(item[0], Image.Image) or "uint8" in str(getattr(item[0], "dtype", ""))):
        return None
    shape = list(image_tensor(item[0]).shape)
    return {"images": True, "shape": shape, "dtype": "uint8", "target": None}


def unlabelled_images(path: Path, inputs: Inputs, keeps_size: bool) -> tuple[ImageFiles, list[str]]:
    """Every image at or under `path`, and notes. `keeps_size` is for an augment that resizes."""
    root, names, others = path.parent, [path.name], []
    if path.is_dir():
        root, names = path, []
        for parent, children, files in os.walk(path, followlinks=True):
            children[:] = [name for name in children if not is_clutter(name)]
            names += [str(Path(parent, name).relative_to(path)) for name in files if is_image(name)]
            others += [name for name in files if not is_image(name) and not is_clutter(name)]
    refuse_unread_images(path, others)
    if not names:
        raise UserError(f"{path} holds no images.")
    notes = [f"Left out {len(others):,} file(s) that are not named as images."] if others else []
    arguments = root, Texts(pack(sorted(names))), _zeros(len(names), inputs), None
    if (shape := inputs["shape"]) is None:
        return ImageFiles(*arguments), notes
    if shape[0] not in (1, 3):
        raise UserError(f"the run's images have {shape[0]} channels. Give them in a .npy file.")
    images = _Converted(*arguments)
    images.mode, images.size = "L" if shape[0] == 1 else "RGB", None if keeps_size else shape[:0:-1]
    size = "" if keeps_size else f" of {shape[2]}x{shape[1]} pixels"
    kind = "grey" if shape[0] == 1 else "colour"
    return images, [*notes, f"Images are converted to {kind}{size}, as the training set's are."]


def unlabelled_arrays(path: Path, inputs: Inputs) -> ArrayDataset:
    x = load_array(path, "x")
    dataset = ArrayDataset(x, _zeros(len(x), inputs))
    shape = list(dataset.x.shape[1:])
    if dataset.holds_images != inputs["images"] or inputs["shape"] not in (None, shape):
        raise UserError(
            f"{path} holds {x.dtype} records of shape {shape}, but the run was trained on "
            f"{inputs['dtype']} of shape {inputs['shape'] or '[3, H, W]'}. Save them in that form."
        )
    return dataset


def _zeros(count: int, inputs: Inputs) -> np.ndarray:
    target = inputs["target"]
    return np.zeros(count, np.int64) if target is None else np.zeros((count, *target), np.float32)


class _Converted(ImageFiles):
    mode: str
    size: list[int] | None

    def __getitem__(self, record: int) -> tuple[torch.Tensor, Target]:
        image = decode(self.encoded(record), self.name_of(record)).convert(self.mode)
        if self.size is not None:
            image = image.resize((self.size[0], self.size[1]), Image.Resampling.BILINEAR)
        target = self.targets[record]
        return unit_range(image_tensor(image)), torch.as_tensor(target)
