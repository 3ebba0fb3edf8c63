"""Tar shards: which shard is which split, and which member is the image and the label."""

import os
import tarfile
from pathlib import Path

import pytest

from evenstep import UserError
from evenstep.sources import index, tar_shards
from support.files import advice, encoded, listing, notes, photo, put, tar

PNG = encoded(photo(0, (8, 8)), "PNG")


def plain(n):
    return {"png": PNG, "cls": b"%d" % (n % 3)}


def shard(path, fields=plain, count=6):
    tar(path, [(f"{n}.{end}", data) for n in range(count) for end, data in fields(n).items()])


def contents(dataset):
    return [(dataset.encoded(n), label) for n, (_, label) in enumerate(listing(dataset))]


@pytest.mark.parametrize("keys", [(1, 2, 1, 2), (1, 1, 1, 2)])
def test_a_name_that_comes_again_starts_a_new_record(keys):
    records = [(key, b"image %d" % n, str(n)) for n, key in enumerate(keys)]
    members = [(f"{k}.jpg", x, f"{k}.cls", y.encode()) for k, x, y in records]
    tar("a/0.tar", [pair for each in members for pair in (each[:2], each[2:])])
    tar("scattered/0.tar", [each[:2] for each in members] + [each[2:] for each in members])
    assert sorted(contents(tar_shards("a"))) == [(x, y) for _, x, y in records]
    with pytest.raises(UserError, match="which label is whose"):
        tar_shards("scattered")


def test_repeated_keys_read_as_in_webdataset():
    webdataset = pytest.importorskip("webdataset")
    with webdataset.TarWriter("0.tar") as writer:
        for n, key in enumerate(["001", "002", "001", "002"]):
            writer.write({"__key__": key, ("png", "jpg")[n // 2]: b"image %d" % n, "cls": n})
    theirs = webdataset.WebDataset("0.tar", shardshuffle=False)
    expected = [(each.get("png") or each["jpg"], each["cls"].decode()) for each in theirs]
    assert contents(tar_shards("0.tar")) == expected and len(expected) == 4


def test_a_repeated_key_lends_no_label_to_its_earlier_use():
    tar(
        "0.tar", [("a.jpg", PNG), ("b.jpg", PNG), ("b.cls", b"0"), ("a.cls", b"1"), ("a.jpg", b"2")]
    )
    [skip] = advice(tar_shards, "0.tar")
    assert listing(tar_shards("0.tar", **skip)) == [("b.jpg", "0")]  # the second `a` is no image
    tar("1.tar", [("a.jpg", PNG), ("a.jpg", PNG), ("b.txt", b""), ("a.cls", b"1")])
    with pytest.raises(UserError, match="which label is whose"):
        tar_shards("1.tar")


@pytest.mark.parametrize("name", ["food-eval-0", "eval/0", "food_hold-out", "testset0"])
def test_a_held_out_shard_is_not_trained_on(name):
    shard("data/food-train-0.tar"), shard(f"data/{name}.tar", count=3)
    assert (len(tar_shards("data")), len(tar_shards("data", "val"))) == (6, 3)
    assert f"val is {name}.tar" in notes(tar_shards("data"))
    shard("data/val-0.tar", count=2)
    keys = advice(tar_shards, "data")[0]
    assert (len(tar_shards("data", **keys)), len(tar_shards("data", "val", **keys))) == (6, 2)


def test_a_word_in_every_name_gives_no_split_and_a_doubtful_name_is_refused():
    shard("a/test-tubes-train.tar"), shard("a/test-tubes-val.tar", count=3)
    assert len(tar_shards("a")) == 6
    shard("b/train-0.tar"), shard("b/val-train-0.tar", count=3), shard("b/val-1.tar", count=1)
    shard("b/train_eval.tar")
    [keys] = advice(tar_shards, "b")
    assert (len(tar_shards("b", **keys)), len(tar_shards("b", "val", **keys))) == (6, 4)
    with pytest.raises(UserError, match="in train and again in val"):
        tar_shards("b", splits={"train": "*.tar", "val": "val-1.tar"})


def test_braces_expand_and_a_missing_shard_is_named():
    for n in range(8, 12):
        shard(f"data/part-{n:03}.tar", count=n)
    assert len(tar_shards("data/part-{008..010}.tar")) == 8 + 9 + 10
    splits = {"train": "part-{008,010}.tar", "val": ["part-011.tar"]}
    assert len(tar_shards("data", "val", splits=splits)) == 11
    assert "left out: part-009.tar" in notes(tar_shards("data", splits=splits))
    assert not tar_shards("data").plan_notes
    with pytest.raises(UserError, match=r"part-012\.tar, which is no"):
        tar_shards("data/part-{008..012}.tar")


@pytest.mark.parametrize("pair", [("rgb.png", "depth.png"), ("jpg", "png"), ("mask.png", "jp2")])
def test_a_key_chooses_between_two_images_and_the_cache_follows_it(pair, monkeypatch):
    monkeypatch.setattr(index, "_SETTLED_NANOSECONDS", -(10**9))
    images = [PNG, encoded(photo(1, (8, 8)), "PNG")]
    shard("0.tar", lambda n: {**dict(zip(pair, images, strict=True)), "cls": b"0"})
    for keys, image, other in zip(advice(tar_shards, "0.tar"), images, pair[::-1], strict=True):
        assert contents(dataset := tar_shards("0.tar", **keys)) == [(image, "0")] * 6
        assert f"left out: 6 .{other}" in notes(dataset)


def test_the_image_named_like_the_label_is_the_input_and_the_plan_says_so():
    shard("0.tar", lambda n: {"a_mask.png": b"", **plain(n), "txt": b"thing %d" % n})
    assert listing(dataset := tar_shards("0.tar"))[1] == ("1.png", "1")
    assert "image is .png and the label is .cls" in notes(dataset)
    assert "6 .a_mask.png, 6 .txt" in notes(dataset)


@pytest.mark.parametrize(("end", "label"), [("txt", "a photo of {}"), ("cls", "0.{}5")])
def test_captions_and_measurements_are_classes_only_if_asked(end, label):
    shard("0.tar", lambda n: {"png": PNG, end: label.format(n).encode()})
    [keys] = advice(tar_shards, "0.tar")
    assert tar_shards("0.tar", **keys).classes == [label.format(n) for n in range(6)]
    shard("1.tar", lambda n: {"png": PNG, end: label.format(n % 2).encode()})
    assert tar_shards("1.tar").targets.tolist() == [0, 1] * 3


def test_a_caption_does_not_stand_in_for_a_missing_label():
    shard("0.tar", lambda n: {"txt": b"a thing", **(plain(n) if n else {"png": PNG})})
    member, skip = advice(tar_shards, "0.tar")
    assert tar_shards("0.tar", **member, **skip).targets.tolist() == [1, 2, 0, 1, 2]


@pytest.mark.parametrize(
    "labels",
    [{"class": b"cat"}, {"json": b'{"animal": "cat"}'}, {"fine.cls": b"cat", "coarse.cls": b"pet"}],
)
def test_a_key_names_an_unusual_label(labels):
    shard("0.tar", lambda n: {"png": PNG, **labels})
    assert tar_shards("0.tar", **advice(tar_shards, "0.tar")[0]).classes == ["cat"]


def test_records_of_an_unknown_suffix_are_read_or_counted_as_asked():
    jp2 = encoded(photo(0, (32, 32)), "JPEG2000")
    shard("0.tar", lambda n: {"jp2": jp2, "cls": b"1"} if n % 2 else plain(n))
    read, skip = advice(tar_shards, "0.tar")
    assert [x.shape[1] for x, _ in tar_shards("0.tar", **read)] == [8, 32] * 3
    assert len(rest := tar_shards("0.tar", **skip)) == 3 and "Skipped 3 " in notes(rest)
    shard("1.tar", lambda n: {"npy": b"0", "cls": b"1"})
    with pytest.raises(UserError, match=r"0\.npy.*\nStore the images as JPEG or PNG\.$"):
        tar_shards("1.tar", skip_unreadable=True)


def test_hard_links_are_records_and_symbolic_links_need_dereferencing():
    put("in/a.png", PNG), put("in/a.cls", "0"), put("in/b.cls", "1"), put("in/c.cls", "2")
    os.link("in/a.png", "in/b.png"), Path("in/c.png").symlink_to("a.png")
    for name, dereference in (("0.tar", False), ("1.tar", True)):
        with tarfile.open(name, "w", dereference=dereference) as archive:
            archive.add("in")
    with pytest.raises(UserError, match="--dereference"):
        tar_shards("0.tar")
    assert contents(tar_shards("1.tar")) == [(PNG, label) for label in "012"]
    with tarfile.open("2.tar", "w") as archive:
        archive.add("in", filter=lambda info: None if "/c." in info.name else info)
    assert contents(tar_shards("2.tar")) == [(PNG, label) for label in "01"]


def test_splits_with_the_same_member_names_share_no_cache(monkeypatch):
    monkeypatch.setattr(index, "_SETTLED_NANOSECONDS", -(10**9))
    shard("data/train.tar", lambda n: {**plain(n), "png": PNG if n else b""}), shard("data/val.tar")
    assert [len(tar_shards("data", s, skip_unreadable=True)) for s in ("train", "val")] == [5, 6]
