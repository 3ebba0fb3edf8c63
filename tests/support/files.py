"""Small datasets on disk, in the real formats."""

import io
import pickle
import re
import shlex
import tarfile
from pathlib import Path

import numpy as np
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from PIL import Image

from evenstep import UserError


def photo(seed, size=(48, 40), tint=0):
    """Smooth like a photograph, and mostly of the tint's colour."""
    coarse = np.random.default_rng(seed).integers(0, 130, (5, 5, 3), dtype=np.uint8)
    coarse[..., tint % 3] += 120
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def encoded(image, kind="JPEG", **options):
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def put(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(path)


def class_folders(root, each=6, classes=("cat", "dog", "eel"), size=(48, 40), seed=0):
    for tint, name in enumerate(classes):
        for number in range(each):
            image = photo([seed, tint, number], size, tint)
            put(Path(root) / name / f"{number}.jpg", encoded(image, quality=95))
    return Path(root)


def tar(path, members):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))


def cifar(root, classes=10, each=8):
    """Returns the training images and labels that it wrote."""
    if classes == 10:
        folder, meta, key = "cifar-10-batches-py", "batches.meta", "label"
        names = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    else:
        folder, meta, key, names = "cifar-100-python", "meta", "fine_label", ["train", "test"]
    draws, written = np.random.default_rng(0), []
    for name in names:
        data = draws.integers(0, 256, (each, 3072), dtype=np.uint8)
        written.append((data.reshape(-1, 3, 32, 32), labels := draws.integers(0, classes, each)))
        batch = {b"batch_label": b"x", f"{key}s".encode(): labels.tolist(), b"data": data}
        put(Path(root) / folder / name, pickle.dumps(batch, 2))
    class_names = {f"{key}_names": [f"class {n}" for n in range(classes)]}
    put(Path(root) / folder / meta, pickle.dumps(class_names, 2))
    return [np.concatenate(part) for part in zip(*written[:-1], strict=True)]


def listing(dataset):
    """Each record's file name and class name."""
    labels = (dataset.classes[label] for label in dataset.targets)
    return [(Path(dataset.name_of(n)).name, label) for n, label in enumerate(labels)]


def notes(dataset):
    return "\n".join(dataset.plan_notes)


def advice(reader, *arguments, **keys):
    """The `dataset.KEY=VALUE` of a reader's refusal, in order, as a shell and Hydra read them."""
    with pytest.raises(UserError) as refusal:
        reader(*arguments, **keys)
    fix = str(refusal.value).partition("\n")[2]
    words = re.findall(r"'dataset\.[^']+'|dataset\.\w+=\S*[^\s.,]", fix)
    overrides = OverridesParser.create().parse_overrides(shlex.split(" ".join(words)))
    return [{each.key_or_group.removeprefix("dataset."): each.value()} for each in overrides]
