import shutil
from collections import Counter

import numpy as np
import pytest

from evenstep import UserError
from evenstep.sources import (
    ArrayDataset,
    Parts,
    array_files,
    hold_out,
    image_folder,
    manifest,
    tar_shards,
    tokens,
)
from evenstep.sources.holdout import Holdout, carve
from evenstep.sources.image_files import ImageFiles
from support.files import class_folders, encoded, photo, put, tar

from evenstep_lab.language import Text


def noise(count, classes=2, seed=0, shape=(4,)):
    draws = np.random.default_rng(seed)
    return draws.normal(size=(count, *shape)).astype("f4"), draws.integers(0, classes, count)


def held(dataset, **keys):
    return set(carve(dataset, Holdout(**keys)).val.indices.tolist())


def held_files(root, **keys):
    dataset = image_folder(root)
    return {dataset.stored_name(each) for each in held(dataset, **keys)}


@pytest.mark.parametrize("seed", range(20))
def test_the_count_is_exact_and_each_class_keeps_its_share(seed):
    draws = np.random.default_rng(seed)
    count, classes, share = draws.integers(30, 400), draws.integers(1, 30), draws.uniform(0.05, 0.5)
    x, y = noise(count, classes, seed)
    records = held(ArrayDataset(x, y), val_fraction=share, split_seed=seed)
    assert len(records) == round(count * share)
    chosen = Counter(y[list(records)])
    for label, size in Counter(y).items():
        assert abs(chosen[label] - size * share) < 2 + size * 0.1


@pytest.mark.parametrize("seed", range(10))
def test_folds_cover_each_record_once_and_keep_groups_and_copies_together(seed):
    x, y = noise(120, seed=seed)
    x[100:] = x[:20]
    dataset = ArrayDataset(x, y)
    dataset.groups = np.random.default_rng(seed).integers(0, 90, 120)
    folds = [held(dataset, folds=4, fold=fold) for fold in range(4)]
    assert sorted(each for fold in folds for each in fold) == list(range(120))
    side = {record: number for number, fold in enumerate(folds) for record in fold}
    assert all(side[n] == side[100 + n] for n in range(20))
    assert len({(group, side[n]) for n, group in enumerate(dataset.groups)}) == len(
        {*dataset.groups}
    )


def test_as_many_folds_as_groups_leave_one_out_however_uneven_they_are():
    dataset = ArrayDataset(*noise(60))
    dataset.groups = np.repeat(["a", "b", "c", "d"], [50, 1, 2, 7])
    left_out = [set(dataset.groups[list(held(dataset, folds=4, fold=n))]) for n in range(4)]
    assert sorted(map(sorted, left_out)) == [["a"], ["b"], ["c"], ["d"]]
    with pytest.raises(UserError, match="4 groups"):
        held(dataset, folds=5)


def test_large_records_that_differ_only_at_an_edge_are_no_copies():
    x = np.zeros((40, 3, 64, 64), np.uint8)
    x[:, 0, 0, 0] = np.arange(40) // 2
    records = held(ArrayDataset(x, np.zeros(40, int)), val_fraction=0.25)
    assert len(records) == 10 and records == {each ^ 1 for each in records}


@pytest.mark.parametrize("keys", [{"val_fraction": 0.2}, {"folds": 5, "fold": 2}])
def test_one_more_photo_or_class_moves_only_a_few(keys):
    class_folders("photos", 30, size=(8, 8))
    before = held_files("photos", **keys)
    for number, name in enumerate(["cat/00.jpg", "dog/x.jpg", "ant/0.jpg"]):
        put(f"photos/{name}", encoded(photo(900 + number)))
        after = held_files("photos", **keys)
        assert len(before ^ after) <= 4
        before = after
    shutil.move("photos", "elsewhere")
    assert held_files("elsewhere", **keys) == before


def test_only_files_of_one_size_and_ending_are_read_whole():
    class_folders("photos", 10)
    shutil.copy("photos/cat/0.jpg", "photos/dog/copy.jpg")
    whole, endings = [], []

    class Watched(ImageFiles):
        def encoded(self, record):
            whole.append(self.stored_name(record))
            return super().encoded(record)

        def ending(self, record, count):
            endings.append(record)
            return super().ending(record, count)

    dataset = image_folder("photos")
    dataset.__class__ = Watched
    for fold in range(3):
        names = {dataset.stored_name(each) for each in held(dataset, folds=3, fold=fold)}
        assert ("cat/0.jpg" in names) == ("dog/copy.jpg" in names)
    assert set(whole) == {"cat/0.jpg", "dog/copy.jpg"}
    assert len(set(endings)) == len(dataset)


def test_copies_in_shards_and_across_parts_stay_together():
    images = [encoded(photo(number)) for number in range(12)]
    for name in "ab":
        members = [
            m
            for n, i in enumerate(images)
            for m in [(f"{name}{n}.jpg", i), (f"{name}{n}.cls", b"0")]
        ]
        tar(f"shards/{name}.tar", members)
    dataset = tar_shards("shards")
    assert len({dataset.encoded(each) for each in held(dataset, val_fraction=0.25)}) == 3
    parts = Parts(a=tar_shards("shards/a.tar"), b=tar_shards("shards/b.tar"))
    records = held(parts, val_fraction=0.25)
    assert records == {(each + 12) % 24 for each in records}


def test_a_group_column_keeps_each_patient_on_one_side():
    paths = sorted(class_folders("photos", 10).glob("*/*"))
    rows = [f"{path},{path.parent.name},p{n % 6}\n" for n, path in enumerate(paths)]
    put("scans.csv", "path,label,patient\n" + "".join(rows))
    records = held(manifest("scans.csv", group_column="patient"), val_fraction=0.33)
    assert len(records) == 10 and len({each % 6 for each in records}) == 2


def test_arrays_follow_a_split_array_and_a_group_array():
    x, y = noise(30)
    split = np.repeat(["train", "val", "test"], [20, 6, 4])
    np.savez("all.npz", x=x, y=y, split=split, site=np.arange(30) % 5)
    sets = [array_files("all.npz", each, group_column="site") for each in ("train", "val", "test")]
    assert np.array_equal(np.concatenate([each.x for each in sets]), x)
    assert len({each % 5 for each in held(sets[0], val_fraction=0.2)}) == 1
    assert len(array_files("all.npz", split_column=False)) == 30


def test_a_dataset_of_the_users_own_is_split_unread():
    class Unread:
        groups = tuple("abcde" * 8)

        def __len__(self):
            return 40

        def __getitem__(self, record):
            raise AssertionError

    assert len({each % 5 for each in held(Unread(), val_fraction=0.4)}) == 2


@pytest.mark.parametrize("packing", ["stream", "documents"])
def test_no_document_is_on_both_sides(packing):
    documents = [chr(ord("A") + n % 30) * (20 + n % 30) for n in range(60)]  # each one twice
    sides = hold_out(tokens("bytes", 64, documents=documents, packing=packing), 0.2)
    texts = [
        bytes(t for n in range(len(s)) for t in s[n]["input_ids"] if 0 < t < 256) for s in sides
    ]
    assert not set(texts[0]) & set(texts[1]) and len(set(texts[1])) in (5, 6)
    for text in texts:  # in their order, less what is left after the last row
        assert "".join(d for d in documents if ord(d[0]) in text).encode().startswith(text)


def test_overlapping_windows_are_not_dealt_to_both_sides():
    put("book.txt", bytes(range(200)))
    windows = Text("book.txt", 8, "train")
    for keys in ({"val_fraction": 0.2}, {"folds": 3, "fold": 1}):
        carved = carve(windows, Holdout(**keys))
        train, val = (
            {int(t) for item in s for t in item["tokens"]} for s in (carved.train, carved.val)
        )
        assert not train & val and train | val == set(range(180))
