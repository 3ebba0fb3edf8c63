"""The loaders that people would pick instead, each as well as its documentation allows."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from evenstep.loaders.feed import usable_cores

BATCH, CORES = 128, usable_cores()
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
AS_FLOATS = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
_IN_GREY_LEVELS = {"mean": [255 * each for each in MEAN], "std": [255 * each for each in STD]}


class SmallImages:
    """As torchvision's CIFAR-10 gives them."""

    def __init__(self, images: np.ndarray, last_steps: list[Any] = AS_FLOATS) -> None:
        steps = [transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip(), *last_steps]
        self.images, self.transform = images, transforms.Compose(steps)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, record: int) -> tuple[Any, int]:
        return self.transform(Image.fromarray(self.images[record])), 0


def photo_steps(last_steps: list[Any] = AS_FLOATS) -> Any:
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), *last_steps]
    return transforms.Compose(steps)


def photo_files(root: Path, last_steps: list[Any] = AS_FLOATS) -> Any:
    folder = datasets.ImageFolder(root, photo_steps(last_steps))
    return torch.utils.data.ConcatDataset([folder] * 20)  # so that no epoch ends while it is timed


def epochs_of(loader: Any) -> Iterator[Any]:
    while True:
        yield from loader


def stock(dataset: Any, persistent: bool = True) -> DataLoader[Any]:
    return DataLoader(
        dataset,
        BATCH,
        shuffle=True,
        num_workers=CORES,
        persistent_workers=persistent,
        drop_last=True,
    )


def timm_steps() -> list[Any]:
    from timm.data.transforms import ToNumpy

    return [ToNumpy()]


def timm_loader(dataset: Any) -> Any:
    """uint8 through the workers, which never stop, and normalized a batch at a time."""
    from timm.data.loader import MultiEpochsDataLoader, PrefetchLoader, fast_collate

    options = {"shuffle": True, "num_workers": CORES, "collate_fn": fast_collate, "drop_last": True}
    loader = MultiEpochsDataLoader(dataset, batch_size=BATCH, **options)
    return PrefetchLoader(loader, MEAN, STD, device=torch.device("cpu"))


def dali_small(padded: np.ndarray) -> Iterator[Any]:
    """The images are padded in advance, which leaves DALI one fused operator."""
    from nvidia.dali import fn

    draws = np.random.default_rng(0)

    def graph() -> Any:
        images = fn.external_source(
            lambda: padded[draws.integers(len(padded), size=BATCH)], layout="HWC"
        )
        corner = {f"crop_pos_{axis}": fn.random.uniform(range=(0, 1)) for axis in "xy"}
        return fn.crop_mirror_normalize(
            images, crop=(32, 32), mirror=fn.random.coin_flip(), **corner, **_IN_GREY_LEVELS
        )

    return _dali(graph)


def dali_photos(root: Path, trivial: bool = False) -> Iterator[Any]:
    """Its own reader, and a decoder that decodes only the crop."""
    from nvidia.dali import fn, types
    from nvidia.dali.auto_aug.trivial_augment import trivial_augment_wide

    def graph() -> Any:
        files, _ = fn.readers.file(file_root=str(root), shuffle_after_epoch=True)
        images = fn.decoders.image_random_crop(
            files, random_area=[0.08, 1.0], random_aspect_ratio=[3 / 4, 4 / 3]
        )
        images = fn.resize(images, size=[224, 224], interp_type=types.INTERP_TRIANGULAR)
        if trivial:
            images = trivial_augment_wide(images, interp_type=types.INTERP_NN)
        return fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), **_IN_GREY_LEVELS)

    return _dali(graph, conditionals=trivial)


def _dali(graph: Any, conditionals: bool = False) -> Iterator[Any]:
    from nvidia.dali import pipeline_def

    options = {"batch_size": BATCH, "num_threads": CORES, "device_id": None, "exec_dynamic": True}
    pipeline = pipeline_def(graph, enable_conditionals=conditionals, **options)()
    pipeline.build()
    while True:
        yield torch.from_dlpack(pipeline.run()[0].as_tensor())
