"""Loaders alone, from the data to normalized float batches."""

import statistics
import time
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import peers
from measuring import Result, compare, rate
from peers import BATCH, CORES, epochs_of
from photos import photo_folder

from evenstep import Steps
from evenstep.augment import CropFlip, ResizedCrop
from evenstep.loaders import Dali, Memory, Threads, in_workers
from evenstep.sources import ArrayDataset, image_folder


def _images(count: int = 50_000) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (count, 32, 32, 3), np.uint8)


def _ours(dataset: Any, augment: Any, loader: Any) -> Steps:
    return Steps(dataset, BATCH, "10000epochs", augment=augment, loader=loader, workers=CORES)


def small_images(rounds: int) -> Result:
    images = _images()
    padded = np.pad(images, [(0, 0), (4, 4), (4, 4), (0, 0)])
    arrays = ArrayDataset(images, np.zeros(len(images), np.int64))
    loaders = {
        "evenstep memory": lambda: _ours(arrays, CropFlip(), Memory),
        "DALI": lambda: peers.dali_small(padded),
        "timm": lambda: epochs_of(peers.timm_loader(peers.SmallImages(images, peers.timm_steps()))),
        "stock DataLoader": lambda: epochs_of(peers.stock(peers.SmallImages(images))),
    }
    timed = {name: lambda make=make: rate(make(), BATCH, 1.5) for name, make in loaders.items()}
    return compare("32x32 images, pad-4 crop and flip (images a second)", timed, "DALI", rounds)


def photos(rounds: int) -> Result:
    root = photo_folder()
    ours = partial(_ours, image_folder(str(root)), ResizedCrop())
    loaders = {
        "evenstep threads, cached": lambda: ours(partial(Threads, cache=256)),
        "evenstep threads": lambda: ours(Threads),
        "evenstep dali": lambda: ours(Dali),
        "evenstep workers": lambda: ours(in_workers),
        "DALI": lambda: peers.dali_photos(root),
        "timm": lambda: peers.timm_loader(peers.photo_files(root, peers.timm_steps())),
        "stock DataLoader": lambda: peers.stock(peers.photo_files(root)),
    }
    timed = {name: lambda make=make: rate(make(), BATCH, 3) for name, make in loaders.items()}
    return compare("JPEGs, random resized crop to 224 (images a second)", timed, "DALI", rounds)


def workers(rounds: int) -> Result:
    dataset = peers.SmallImages(_images())
    timed = {
        "evenstep workers": lambda: rate(_ours(dataset, None, in_workers), BATCH, 2.5),
        "stock": lambda: rate(epochs_of(peers.stock(dataset)), BATCH, 2.5),
    }
    return compare("One dataset and its transforms (images a second)", timed, "stock", 2 * rounds)


def epoch_starts(rounds: int) -> Result:
    steps_an_epoch = 10
    dataset = peers.SmallImages(_images(steps_an_epoch * BATCH))
    for_timm = peers.SmallImages(dataset.images, peers.timm_steps())

    def wait(batches: Iterable[Any], at: int) -> float:
        batches, waits = iter(batches), []
        for _ in range(6 * steps_an_epoch):
            start = time.perf_counter()
            next(batches)
            waits.append(1000 * (time.perf_counter() - start))
            time.sleep(0.06)  # a step on a GPU, slow enough for the workers to keep up
        return statistics.median(waits[steps_an_epoch + at :: steps_an_epoch])

    timed = {
        "evenstep, first batch": lambda: wait(_ours(dataset, None, in_workers), 0),
        "evenstep, mid-epoch": lambda: wait(_ours(dataset, None, in_workers), 6),
        "timm, first batch": lambda: wait(epochs_of(peers.timm_loader(for_timm)), 0),
        "persistent_workers, first batch": lambda: wait(epochs_of(peers.stock(dataset)), 0),
        "stock, first batch": lambda: wait(epochs_of(peers.stock(dataset, persistent=False)), 0),
    }
    return compare("Wait for a batch (ms)", timed, "evenstep, mid-epoch", rounds)
