"""Every loader gives what the plain, record-at-a-time path gives."""

import os
import threading
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset

from evenstep import Steps, UserError
from evenstep.augment import CropFlip, Mix, Normalize, ResizedCrop, When
from evenstep.clock import Schedule
from evenstep.loaders import Dali, Memory, Threads, in_workers
from evenstep.samplers import Sequential
from evenstep.sources import ArrayDataset, image_folder
from support.files import class_folders, encoded, photo, put

no_dali = not (find_spec("nvidia") and find_spec("nvidia.dali"))
DALI = pytest.param(Dali, marks=pytest.mark.skipif(no_dali, reason="needs the dali extra"))
RAW = {"mean": [0.0], "std": [1 / 255]}  # so that differences are in grey levels


def cached(feed, workers):
    return Threads(feed, workers=workers, cache=64)


def load(dataset, augment, loader, workers=2, batch_size=5, length="2epochs", **options):
    steps = Steps(
        dataset, batch_size, length, augment=augment, loader=loader, workers=workers, **options
    )
    return [torch.cat(column) for column in zip(*steps, strict=True)]


def reference(dataset, augment, **options):
    return load(dataset, augment, in_workers, 0, **options)


def arrays(shape=(12, 10, 3)):
    return ArrayDataset(
        np.random.default_rng(0).integers(0, 256, (23, *shape), np.uint8), np.arange(23)
    )


@pytest.mark.parametrize("loader", [Memory, Threads, in_workers, DALI])
@pytest.mark.parametrize("shape", [(12, 10, 3), (3, 9, 12), (3, 3)])
def test_arrays_get_the_same_crops_and_flips_in_every_loader(loader, shape):
    dataset = Subset(arrays(shape), range(2, 23))
    ours = load(dataset, CropFlip(), loader, last_batch="short")
    theirs = reference(dataset, CropFlip(), last_batch="short")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5 if loader is Dali else 0)


def test_a_crop_is_a_window_of_the_padded_image_and_all_windows_occur():
    image = np.arange(1, 37, dtype=np.uint8).reshape(1, 6, 6)
    padded = np.pad(image[0], 2)
    windows = [padded[y : y + 6, x : x + 6] for y in range(5) for x in range(5)]
    expected = {each.tobytes() for window in windows for each in (window, window[:, ::-1])}
    images, _ = load(ArrayDataset(image, [0]), CropFlip(2, **RAW), Memory, length="200batches")
    assert {each.round().byte().numpy().tobytes() for each in images} == expected


@pytest.mark.parametrize("loader", [Memory, Threads, DALI])
def test_mixup_pairs_the_same_records_in_every_loader(loader):
    augment = Mix(CropFlip(), 23, mixup_alpha=1, cutmix_alpha=1)
    torch.testing.assert_close(load(arrays(), augment, loader), reference(arrays(), augment))


def test_threads_give_the_bits_of_the_plain_path_where_they_decode_at_full_scale():
    dataset = image_folder(str(class_folders("photos", size=(60, 145))))
    ours, theirs = load(dataset, ResizedCrop(32), Threads), reference(dataset, ResizedCrop(32))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("loader", [Threads, cached, DALI])
def test_large_photos_stay_within_two_grey_levels_on_average(loader):
    dataset = image_folder(str(class_folders("photos", each=3, size=(413, 301))))
    augment = ResizedCrop(32, **RAW)
    (ours, labels), (theirs, expected) = load(dataset, augment, loader), reference(dataset, augment)
    assert torch.equal(labels, expected)
    assert 0 < (ours - theirs).abs().mean((1, 2, 3)).max() < 2


@pytest.mark.parametrize("loader", [Memory, Threads, in_workers, DALI])
@pytest.mark.parametrize("prefetch", [1, 4])
def test_an_augmentation_stops_at_the_epochs_first_record_at_any_prefetch(loader, prefetch):
    class_folders("photos", each=4, size=(12, 12))
    dataset = arrays() if loader is Memory else image_folder("photos")
    plan = Schedule("by_records", "3epochs", records_per_epoch=12).resolve(5, None)

    def prefetching(feed, workers):
        return (
            loader(feed) if loader is Memory else loader(feed, workers=workers, prefetch=prefetch)
        )

    options = {"records_per_epoch": 12, "length": "3epochs"}
    ours, _ = load(dataset, CropFlip(when=When(plan, until="2epochs")), prefetching, **options)
    on, off = (reference(dataset, each, **options)[0] for each in (CropFlip(), Normalize()))
    assert not torch.allclose(on[23], off[23]) and not torch.allclose(on[24], off[24])
    torch.testing.assert_close(ours, torch.cat([on[:24], off[24:]]), atol=0.05, rtol=0)


@pytest.mark.parametrize("loader", [Threads, in_workers, cached, DALI])
def test_images_grow_by_the_steps_first_position(loader):
    dataset = image_folder(str(class_folders("photos")))
    plan = Schedule("by_batches", "8batches").resolve(4, None)
    augment = ResizedCrop(48, start_size=16, full_size_at="50%", plan=plan)
    steps = Steps(dataset, 4, "8batches", augment=augment, loader=loader, workers=1)
    assert [images.shape[-1] for images, _ in steps] == [16, 16, 32, 32, 48, 48, 48, 48]


@pytest.mark.parametrize("loader", [Threads, in_workers, cached, DALI])
def test_odd_images_come_out_as_a_viewer_shows_them(loader, monkeypatch):
    colour = photo(0, (32, 32))
    grey, exif = colour.convert("L"), Image.Exif()
    exif[0x0112] = 6
    half_clear = colour.copy()
    half_clear.putalpha(128)
    files = {
        "cmyk.jpg": (encoded(colour.convert("CMYK"), quality=98), colour),
        "deep.png": (
            encoded(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), "PNG"),
            grey,
        ),
        "grey.jpg": (encoded(grey, quality=98), grey),
        "palette.png": (encoded(colour.quantize(), "PNG"), colour.quantize()),
        "png.jpg": (encoded(colour, "PNG"), colour),
        "progressive.jpg": (encoded(colour, quality=98, progressive=True, subsampling=0), colour),
        "rgba.png": (
            encoded(half_clear, "PNG"),
            Image.blend(colour, Image.new("RGB", (32, 32), "white"), 0.5),
        ),
        "turned.jpg": (encoded(colour.rotate(90), quality=98, subsampling=0, exif=exif), colour),
    }
    for name, (content, _) in files.items():
        put(f"odd/a/{name}", content)
    whole = ResizedCrop(32, scale=(1, 1), ratio=(1, 1), flip=False, **RAW)
    options = {"sampler": Sequential(8), "batch_size": 8, "length": "1epoch"}
    with pytest.raises(UserError, match=r"deep\.png has more than 8 bits"):
        load(image_folder("odd"), whole, loader, **options)
    monkeypatch.setenv("EVENSTEP_ACCEPT", "bit_depth")
    images, _ = load(image_folder("odd"), whole, loader, **options)
    for image, (name, (_, shown)) in zip(images, files.items(), strict=True):
        difference = image.permute(1, 2, 0).numpy() - np.asarray(shown.convert("RGB"))
        assert np.abs(difference).mean() < 1.5, name


@pytest.mark.parametrize("loader", [Threads, in_workers, cached, DALI])
@pytest.mark.parametrize("kept", [0, 0.8])
def test_an_empty_or_truncated_file_is_named_in_every_loader(loader, kept):
    broken = class_folders("photos") / "dog" / "3.jpg"
    broken.write_bytes(broken.read_bytes()[: int(kept * broken.stat().st_size)])
    threads = threading.active_count()
    with pytest.raises(UserError, match=r"dog/3\.jpg cannot be read"):
        load(image_folder("photos"), ResizedCrop(16), loader)
    assert loader is not Threads or threading.active_count() <= threads


def test_a_batch_that_is_kept_through_a_view_is_not_written_over():
    steps = Steps(arrays(), 5, "2epochs", augment=CropFlip())
    kept = [(images[1:, 0], images[1:, 0].clone()) for images, _ in steps]
    assert all(torch.equal(view, copy) for view, copy in kept)


def test_the_cache_is_built_once_and_again_when_a_photo_changes(monkeypatch):
    monkeypatch.setenv("EVENSTEP_CACHE", "cache")
    class_folders("photos")

    def pixels():
        return load(image_folder("photos"), ResizedCrop(16), cached)[0]

    first = pixels()
    (file,) = (path for path in Path("cache").glob("decoded-v1-*") if path.suffix != ".lock")
    built = file.stat().st_ino
    partial = put(file.with_name(f".{file.name}.1.partial"), b"left by a killed run")
    assert torch.equal(pixels(), first) and file.stat().st_ino == built and not partial.exists()

    os.truncate(file, file.stat().st_size - 100)
    assert torch.equal(pixels(), first)
    time.sleep(0.02)
    put("photos/cat/0.jpg", encoded(photo(99)))
    assert not torch.equal(pixels(), first)
    assert torch.equal(pixels(), reference(image_folder("photos"), ResizedCrop(16))[0])
