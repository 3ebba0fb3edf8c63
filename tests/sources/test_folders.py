"""Image folders and arrays: which folder or array is which split, and what is left out."""

from pathlib import Path

import numpy as np
import pytest

from evenstep import UserError
from evenstep.sources import array_files, image_folder
from support.files import advice, class_folders, encoded, listing, notes, photo, put

CLASSES = ["cat", "dog", "eel"]
JPEG = encoded(photo(0))


@pytest.mark.parametrize(
    ("folders", "sizes"),
    [
        (["images"], [3]),
        (["my birds/v1,2"], [3]),
        (["images", "segmentations"], [3]),
        (["set/train", "set/val"], [3, 6]),
        (["train/train", "val/val"], [3, 6]),
        (["seg_train", "seg_test"], [3, 6]),
        (["seg_train/seg_train", "seg_test/seg_test"], [3, 6]),
        (["photos", "eval"], [3, 6]),
    ],
)
def test_folders_above_the_classes_are_refused_with_advice_that_works(folders, sizes):
    for each, folder in enumerate(folders, 1):
        class_folders(f"data/{folder}", each)
    fix, insist = advice(image_folder, "data")
    found = [image_folder(**{"root": "data"} | fix, split=s) for s in ("train", "val", "test")]
    assert [(len(each), each.classes) for each in found if each] == [(n, CLASSES) for n in sizes]
    assert image_folder("data", **insist).classes != CLASSES


def test_flat_folders_named_like_splits_are_not_two_classes():
    class_folders("data", 1, ("train", "test1"))
    [insist] = advice(image_folder, "data")
    assert image_folder("data", **insist).classes == ["test1", "train"]


def test_classes_that_only_resemble_splits_or_have_subfolders_are_read():
    names = ("bullet_train", "cat", "test_tube", "train")
    dataset = image_folder(str(class_folders("a", 1, names)))
    assert dataset.classes == list(names) and not dataset.plan_notes
    for name in CLASSES:
        class_folders(f"b/{name}", 1, ("indoor", "outdoor"))
    assert image_folder("b").classes == CLASSES and "6 subfolders" in notes(image_folder("b"))
    assert "only one class" in notes(image_folder(str(class_folders("c", 1, ("cat",)))))


def test_what_would_be_left_out_is_refused_or_named(monkeypatch):
    for name in ("train", "valid", "extra"):
        class_folders(f"data/{name}", 1)
    put("data/test/0.jpg", JPEG), put("data/train/cat/a.dcm", ""), put("data/train/fox/a.dcm", "")
    keys = advice(image_folder, "data")[0]
    with pytest.raises(UserError, match=r"\.dcm"):
        image_folder("data", **keys)
    monkeypatch.setenv("EVENSTEP_ACCEPT", "files")
    said = notes(image_folder("data"))
    assert "val is valid/" in said and "left out: extra/, test/ (no class folders)" in said
    assert "2 .dcm" in said and "having no images: fox" in said
    assert image_folder("data", "test") is None
    with pytest.raises(UserError, match="Did you mean extra"):
        image_folder("data", splits={"train": "xtra"})


def test_tiny_imagenet_takes_its_validation_labels_from_its_table():
    for name in ("train/n01/images/a", "train/n02/images/b", "test/images/c"):
        put(f"data/{name}.JPEG", JPEG)
    put("data/val/images/val_0.JPEG", JPEG), put("data/val/images/val_1.JPEG", JPEG)
    put(
        "data/val/val_annotations.txt", "val_0.JPEG\tn02\t0\t1\t9\t9\nval_1.JPEG\tn01\t0\t1\t9\t9\n"
    )
    assert listing(image_folder("data")) == [("a.JPEG", "n01"), ("b.JPEG", "n02")]
    assert listing(image_folder("data", "val")) == [("val_0.JPEG", "n02"), ("val_1.JPEG", "n01")]
    assert image_folder("data", "test") is None


ARRAYS = [np.zeros((4, 8, 8), np.uint8), np.arange(4), np.ones((2, 8, 8), np.uint8), np.arange(2)]


def assert_holds_the_arrays(root, **keys):
    found = [array_files(root, split, **keys) for split in ("train", "test")]
    for ours, theirs in zip(
        [a for d in found for a in (d.x[:, 0], d.targets)], ARRAYS, strict=True
    ):
        assert np.array_equal(ours, theirs)


@pytest.mark.parametrize(
    "names", ["X_train y_train X_test y_test", "train_images train_labels test_images test_labels"]
)
def test_arrays_are_found_under_their_published_names(names):
    Path("one").mkdir(), Path("many").mkdir()
    named = dict(zip(names.split(), ARRAYS, strict=True))
    np.savez("one/mnist.npz", **named, extra=[0])
    for name, array in named.items():
        np.save(f"many/{name}.npy", array)
    for root in ("one", "one/mnist.npz", "many"):
        assert_holds_the_arrays(root)
    said = notes(array_files("one/mnist.npz"))
    assert f"train is {' and '.join(names.split()[:2])}" in said and "left out: extra" in said


def test_arrays_of_other_names_are_named_by_a_key():
    np.savez("train.npz", *ARRAYS[:2]), np.savez("test.npz", *ARRAYS[2:])
    assert_holds_the_arrays(".", **advice(array_files, ".")[0])


def test_a_key_says_whether_an_array_holds_classes_or_numbers():
    for y in (np.arange(4.0), np.eye(4)):
        np.savez("a.npz", x=ARRAYS[0], y=y)
        targets = array_files("a.npz", label_type="class").targets
        assert targets.dtype == np.int64 and targets.tolist() == [0, 1, 2, 3]
    np.savez("a.npz", x=ARRAYS[0], y=np.arange(4) / 2)
    [keys] = advice(array_files, "a.npz", label_type="class")
    assert array_files("a.npz", **keys).targets.tolist() == [0, 0.5, 1, 1.5]
