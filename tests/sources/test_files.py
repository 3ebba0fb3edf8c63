"""Users' files, as they really come."""

from pathlib import Path

import numpy as np
import pytest
import torch

from evenstep import UserError
from evenstep.sources import array_files, image_folder, index, manifest, tar_shards
from evenstep.sources.formats import folders
from evenstep.sources.weights import weighted
from support.files import class_folders, encoded, listing, photo, put, tar

JPEG = encoded(photo(0))


def test_a_class_missing_from_val_shifts_no_label():
    class_folders("data/train", 1)
    class_folders("data/val", 1, ("cat", "eel"))
    assert image_folder("data", "val").targets.tolist() == [0, 2]
    class_folders("data/val", 1, ("dogs",))
    with pytest.raises(UserError, match="Did you mean dog"):
        image_folder("data", "val")


def test_clutter_is_ignored_and_every_common_format_is_read():
    kinds = {"a.JPEG": "JPEG", "b.webp": "WEBP", "c.bmp": "BMP", "d.tiff": "TIFF", "e.jpg": "PNG"}
    for name, kind in kinds.items():
        put(f"data/cat/{name}", encoded(photo(0), kind))
    for name in (
        "cat/.ipynb_checkpoints/x.jpg",
        ".ipynb_checkpoints/x.jpg",
        "__MACOSX/cat/x.jpg",
        "cat/._a.jpg",
        "cat/Thumbs.db",
    ):
        put(f"data/{name}", b"not an image")
    assert listing(image_folder("data")) == [(name, "cat") for name in kinds]
    assert [image.shape for image, _ in image_folder("data")] == [(3, 40, 48)] * 5


def test_skipping_unreadable_files_is_asked_for_and_counted():
    put(class_folders("data", 2) / "dog/0.jpg", JPEG[:300])
    dataset = image_folder("data", skip_unreadable=True)
    assert dataset.targets.tolist() == [0, 0, 1, 2, 2] and len(list(dataset)) == 5
    assert "Skipped 1 " in dataset.plan_notes[0] and "dog/0.jpg" in dataset.plan_notes[0]


def test_an_index_is_cached_until_the_files_change(monkeypatch):
    monkeypatch.setattr(index, "_SETTLED_NANOSECONDS", -(10**9))
    class_folders("data", 2)
    image_folder("data")
    with monkeypatch.context() as patch:
        patch.delattr(folders, "_scan")
        assert len(image_folder("data")) == 6
    put("data/fox/0.jpg", JPEG)
    assert image_folder("data").classes == ["cat", "dog", "eel", "fox"]


CLEAN = "path,label,weight\nin/a.jpg,007,1.5\nin/b.jpg,7,2\nin/é.jpg,NA,0.5\n"
SAVED_AS = {
    "clean": CLEAN.encode(),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "Windows-1252 with CRLF": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".5", ",5").encode(),
    "a title and empty rows": ("My images,,\n\n" + CLEAN.replace("2\n", "2\n,,\n\n")).encode(),
    "header case and spaces": CLEAN.replace("path,label", "Path , LABEL").encode(),
    "backslashes": CLEAN.replace("/", "\\").encode(),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_manifest_reads_the_same_however_it_was_saved(way):
    for name in "abé":
        put(f"data/in/{name}.jpg", JPEG)
    put("data/list.csv", SAVED_AS[way])
    encodings = {"UTF-16 with tabs": "utf-16", "Windows-1252 with CRLF": "cp1252"}
    dataset = manifest("data", encoding=encodings.get(way))
    assert listing(dataset) == [("a.jpg", "007"), ("b.jpg", "7"), ("é.jpg", "NA")]
    assert dataset.weights.tolist() == [1.5, 2, 0.5]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("path,label\na.jpg,\n", "line 2 has no label"),
        ("path,label\na.jpg,x,y\n", "line 2 has 3 cells"),
        ("path;label;weight\na.jpg;x;1,000\n", "decimal or thousands"),
        ("path,label,split\na.jpg,x,trian\n", "not train, val or test"),
        ("path,label\nb.jpg,x\n", "no such file"),
        ("", "is empty"),
    ],
)
def test_an_ambiguous_manifest_is_refused_with_the_cause(content, cause):
    put("a.jpg", JPEG)
    with pytest.raises(UserError, match=cause):
        manifest(str(put("list.csv", content)))


@pytest.mark.parametrize(
    ("key", "content"),
    [
        ("weights", "0.5\n0\n1.5"),
        ("weights", "\ufeffWeight\r\n0,5\r\n0\r\n1,5\r\n\r\n"),
        ("weights", "path;weight\neel\\0.jpg;1,5\ncat\\0.jpg;0,5\ndog\\0.jpg;0\n"),
        ("weights", "weight;note\n1,000.5;\n0;\n3 001,5;"),
        ("weights", "1.000,5\n0\n3001.5"),
        ("class_weights", "Class\tWeight\neel\t3\ndog\t0\n"),
    ],
)
def test_a_weight_file_reads_the_same_however_it_was_saved(key, content):
    dataset, positions = image_folder(str(class_folders("data", 1))), np.arange(200)
    expected = weighted(dataset, 0, [1, 0, 3]).records_at(positions)
    sampler = weighted(dataset, 0, **{key: str(put("weights.csv", content))})
    assert sampler.records_at(positions).tolist() == expected.tolist()


def test_shards_pair_members_with_several_dots_in_any_order():
    tar(
        "data/train-0.tar",
        [("b.v2.cls", b"1\n"), ("a.v1.jpg", JPEG), ("b.v2.jpg", JPEG), ("a.v1.cls", b"0")],
    )
    tar("data/train-1.tar", [("./c.json", b'{"label": 2}'), ("./c.png", encoded(photo(0), "PNG"))])
    tar("data/val-0.tar", [("d.jpg", JPEG), ("d.cls", b"2")])
    assert listing(tar_shards("data")) == [("a.v1.jpg", "0"), ("b.v2.jpg", "1"), ("c.png", "2")]
    assert tar_shards("data", "val").targets.tolist() == [2]


def test_a_record_with_no_label_is_named_and_so_is_a_cut_shard():
    tar("data/0.tar", [("a.jpg", JPEG), ("a.cls", b"0"), ("b.jpg", JPEG)])
    with pytest.raises(UserError, match=r"b\.jpg has no label"):
        tar_shards("data")
    assert len(tar_shards("data", skip_unreadable=True)) == 1
    put("data/0.tar", Path("data/0.tar").read_bytes()[:1000])
    with pytest.raises(UserError, match=r"0\.tar is not a whole tar"):
        tar_shards("data")


def test_arrays_read_alike_from_npz_and_npy_and_in_either_layout():
    images, labels = np.random.default_rng(0).integers(0, 256, (4, 8, 6, 3), np.uint8), np.arange(4)
    Path("a").mkdir(), Path("b").mkdir()
    np.savez("a/train.npz", x=images, y=labels)
    np.save("b/train_x.npy", images.transpose(0, 3, 1, 2))
    np.save("b/train_y.npy", labels[:, None].astype(">i2"))
    for root in "ab":
        x, y = array_files(root)[2]
        assert torch.equal(x, torch.from_numpy(images[2]).permute(2, 0, 1) / 255) and y == 2
    assert not array_files("b").x.flags.writeable  # mapped, and not read
    np.save("b/train_y.npy", np.array([{}] * 4))
    with pytest.raises(UserError, match="not a plain array"):
        array_files("b")
