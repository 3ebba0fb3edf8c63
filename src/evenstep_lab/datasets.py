"""The built-in datasets. Each function returns one split; `conf/dataset/` names them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np

from evenstep.errors import UserError
from evenstep.sources import ArrayDataset, hold_out
from evenstep.sources.cifar import read_cifar_batch, read_cifar_names
from evenstep.sources.idx import find_idx, read_idx

Split = Literal["train", "test"]
SampleSplit = Literal["train", "fit", "val", "test"]

FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


def fashion_sample(split: SampleSplit) -> ArrayDataset:
    """The bundled sample of Fashion-MNIST: 5,000 training and 1,000 test images.

    Args:
        split: `train` or `test`. `fit` and `val` are the two parts that a default run makes of
            `train`, for data that is derived from the sample.
    """
    if split == "train" or split == "test":
        return fashion_mnist(str(Path(__file__).parent / "fashion_sample"), split, download=False)
    whole = fashion_sample("train")
    fit, val = hold_out(whole)
    records = (fit if split == "fit" else val).indices
    return ArrayDataset(whole.x[records], whole.targets[records], FASHION_CLASSES)


def fashion_imbalanced(rarest: float = 0.02) -> ArrayDataset:
    """A long-tailed version of the sample's training split: class sizes fall geometrically.

    Args:
        rarest: The fraction of its records that the last class keeps. The first keeps all.
    """
    whole, kept = fashion_sample("train"), []
    for label, share in enumerate(np.geomspace(1, rarest, len(FASHION_CLASSES))):
        records = np.flatnonzero(whole.targets == label)
        kept += records[: max(1, round(share * len(records)))].tolist()
    return ArrayDataset(whole.x[sorted(kept)], whole.targets[sorted(kept)], FASHION_CLASSES)


def fashion_mnist(root: str, split: Split, download: bool = True) -> ArrayDataset:
    """All of Fashion-MNIST.

    Args:
        root: The folder with the four idx files, directly or under `FashionMNIST/raw`.
        split: `train` or `test`.
        download: Download the files to `root` if they are missing.
    """
    prefix = "train" if split == "train" else "t10k"
    names = [f"{prefix}-images-idx3-ubyte", f"{prefix}-labels-idx1-ubyte"]
    advice = (
        "Put the four idx files (train-images-idx3-ubyte.gz and the others, gzipped or not) "
        "from https://github.com/zalandoresearch/fashion-mnist"
    )
    paths = _locate("FashionMNIST", root, "FashionMNIST/raw", names, download, advice, find_idx)
    images, labels = map(read_idx, paths)
    if images.ndim != 3 or labels.shape != images.shape[:1]:
        raise UserError(f"{paths[1]} does not hold one label for each image of {paths[0]}.")
    return ArrayDataset(images, labels, FASHION_CLASSES)


def cifar10(root: str, split: Split, download: bool = True) -> ArrayDataset:
    """CIFAR-10.

    Args:
        root: The folder with the unpacked files, directly or under `cifar-10-batches-py`.
        split: `train` or `test`.
        download: Download the files to `root` if they are missing.
    """
    batches = [f"data_batch_{n}" for n in range(1, 6)] if split == "train" else ["test_batch"]
    return _cifar(10, root, "cifar-10-batches-py", ["batches.meta", *batches], "label", download)


def cifar100(root: str, split: Split, download: bool = True) -> ArrayDataset:
    """CIFAR-100, with its 100 fine labels.

    Args:
        root: The folder with the unpacked files, directly or under `cifar-100-python`.
        split: `train` or `test`.
        download: Download the files to `root` if they are missing.
    """
    return _cifar(100, root, "cifar-100-python", ["meta", split], "fine_label", download)


def _cifar(
    classes: int, root: str, folder: str, names: list[str], label: str, download: bool
) -> ArrayDataset:
    advice = (
        f"Unpack cifar-{classes}-python.tar.gz from https://www.cs.toronto.edu/~kriz/cifar.html"
    )
    meta, *paths = _locate(f"CIFAR{classes}", root, folder, names, download, advice)
    images, labels = zip(*(read_cifar_batch(path, f"{label}s") for path in paths), strict=True)
    class_names = read_cifar_names(meta, f"{label}_names")
    return ArrayDataset(np.concatenate(images), np.concatenate(labels), class_names)


def _find_file(folder: Path, name: str) -> Path | None:
    return folder / name if (folder / name).is_file() else None


def _locate(
    dataset: str,
    root: str,
    subfolder: str,
    names: list[str],
    download: bool,
    advice: str,
    find: Callable[[Path, str], Path | None] = _find_file,
) -> list[Path]:
    """The named files, which torchvision downloads and verifies if they are not there."""
    folder = Path(root).expanduser().absolute()

    def search() -> list[Any]:
        return [find(folder, name) or find(folder / subfolder, name) for name in names]

    cause = "downloading is off"
    if None in search() and download:
        from torchvision import datasets  # takes seconds, so only when it is needed

        try:
            getattr(datasets, dataset)(str(folder), download=True)
        except (OSError, RuntimeError) as error:
            cause = f"the download failed ({str(error).strip().splitlines()[-1].strip()})"
    if None in (paths := search()):
        raise UserError(
            f"dataset.root has no {names[paths.index(None)]}, and {cause}.\n"
            f"{advice} in {folder}, or point dataset.root at them."
        )
    return paths
