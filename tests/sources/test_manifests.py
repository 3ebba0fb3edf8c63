"""Label files as they are published: their columns, encodings and kinds of label."""

import json
from pathlib import Path

import numpy as np
import pytest

from evenstep import UserError
from evenstep.sources import image_folder, index, manifest
from evenstep.sources.weights import weighted
from support.files import advice, class_folders, encoded, listing, notes, photo, put

JPEG = encoded(photo(0))
EXPECTED = [("1.png", "frog"), ("2 b.png", "truck")]
JSON_LINES = '{"file_name": "1.png", "label": "frog"}\n{"label": "truck", "file_name": "2 b.png"}\n'


@pytest.fixture(autouse=True)
def _images(_in_a_folder_of_its_own, monkeypatch):
    monkeypatch.setattr(index, "_SETTLED_NANOSECONDS", -(10**9))  # every index is cached
    put("1.png", JPEG), put("2 b.png", JPEG)


def labelled(labels, heading="label"):
    rows = [f'{put(f"{n}.jpg", JPEG)},"{label}"\n' for n, label in enumerate(labels)]
    return str(put("a.csv", f"path,{heading}\n" + "".join(rows)))


@pytest.mark.parametrize(
    ("name", "content", "note"),
    [
        ("a.csv", "path,label\n1.png,frog\n2 b.png,truck\n", ""),
        ("a.csv", "id,label\n1,frog\n2 b,truck\n", "2 path(s) lack an extension"),
        ("a.csv", "id,file,class,label\n7,1.png,x,frog\n8,2 b.png,x,truck\n", "out: id, class"),
        ("a.txt", "1.png frog\r\n2 b.png  truck \r\n", ""),
        ("a.txt", "path label\n1.png frog\n2 b.png truck\n", ""),
        ("metadata.jsonl", JSON_LINES, "path is `file_name`"),
    ],
)
def test_published_label_files_are_read(name, content, note):
    put(name, content)
    for dataset in (manifest(name), manifest(".")):
        assert listing(dataset) == EXPECTED
        assert note in notes(dataset) if note else not dataset.plan_notes


@pytest.mark.parametrize(
    ("name", "content", "choices"),
    [
        ("a.csv", "photo,Common name\n1.png,frog\n2 b.png,truck\n", [0, 1]),
        ("a.csv", "1,frog\n2 b,truck\n", [2]),
        ("a.txt", "1.png\tfrog\t0\t9\n2 b.png\ttruck\t0\t9\n", [0]),
        ("a.csv", "frog;1.png\ntruck;2 b.png\n", [0]),
        ("a.jsonl", JSON_LINES.replace("label", "kind"), [0, 1]),
    ],
)
def test_unknown_columns_are_refused_with_advice_that_works(name, content, choices):
    offered = advice(manifest, str(put(name, content)))
    keys = {key: value for n in choices for key, value in offered[n].items()}
    assert listing(manifest(name, **keys)) == EXPECTED


def test_a_list_under_a_header_with_commas_is_told_to_drop_it():
    with pytest.raises(UserError, match="remove the header line"):
        manifest(str(put("a.txt", "path,label\n1.png 0\n")))
    assert listing(manifest(str(put("a.txt", "1.png 0\n")))) == [("1.png", "0")]


def test_an_id_with_two_images_needs_a_key_even_once_it_is_cached():
    assert listing(manifest(str(put("a.csv", "id,label\n1,frog\n")))) == [("1.png", "frog")]
    put("1.jpg", JPEG)
    found = [listing(manifest("a.csv", **keys))[0][0] for keys in advice(manifest, "a.csv")]
    assert found == ["1.jpg", "1.png"]


def test_a_competitions_folder_is_read_by_following_the_advice():
    put("data/train.csv", "id,label\n1,frog\n"), put("data/test.csv", "id\n1\n")
    put("data/train/1.png", JPEG), put("data/test/1.png", b"")
    keys = advice(manifest, "data")[-1]
    assert manifest("data", **keys).encoded(0) == JPEG and manifest("data", "test", **keys) is None


def test_each_split_may_have_its_own_images():
    for split in ("train", "val"):
        put(f"a/{split}.txt", "1.png 0\n"), put(f"a/{split}/1.png", split)
        put(f"b/{split}/metadata.jsonl", JSON_LINES), put(f"b/{split}/1.png", split)
    for root, keys in (("a", advice(manifest, "a")[0]), ("b", {})):
        assert [manifest(root, s, **keys).encoded(0) for s in ("train", "val")] == [
            b"train",
            b"val",
        ]


def test_a_table_left_out_and_an_image_in_two_splits_are_refused():
    (
        put("train.csv", "1.png,frog\n1.png,frog\n"),
        put("val.csv", "2 b.png,frog"),
        put("eval.csv", ""),
    )
    keys = advice(manifest, ".")[0]
    assert "1 row(s) of train repeat an image" in notes(manifest(".", **keys))
    put("val.csv", "1.png,frog")
    with pytest.raises(UserError, match="under both train and val"):
        manifest(".", **keys)


def test_a_split_column_of_another_name_is_not_trained_on_in_silence():
    put("a.csv", "path,label,data set\n1.png,frog,train\n2 b.png,frog,eval\n")
    follow, ignore = advice(manifest, "a.csv")
    assert listing(manifest("a.csv", "val", **follow)) == [("2 b.png", "frog")]
    assert (len(manifest("a.csv", **follow)), len(manifest("a.csv", **ignore))) == (1, 2)


@pytest.mark.parametrize(("encoding", "label"), [("cp1251", "кошка"), ("gbk", "小狗")])
def test_another_encoding_than_utf_8_needs_its_key(encoding, label):
    put("a.csv", f"path,label\n1.png,{label}\n".encode(encoding))
    assert "encoding" in advice(manifest, "a.csv")[0]
    assert manifest("a.csv", encoding=encoding).classes == [label]
    for wrong in ("utf-8", "klingon"):
        with pytest.raises(UserError, match=wrong):
            manifest("a.csv", encoding=wrong)


def test_weight_tables_take_an_encoding_and_are_never_matched_by_a_guess():
    dataset = image_folder(str(class_folders("data", 1, ("кит", "ёж"))))
    put("w.csv", "label,weight\nкит,0\n".encode("cp1251"))
    sampler = weighted(dataset, 0, class_weights="w.csv", encoding="cp1251")
    assert set(sampler.records_at(np.arange(20))) == {1}
    for heading in ("path", "File name"):
        put("w.csv", f"{heading},weight\nёж/0.jpg,0\nкит/0.jpg,1\n".encode("utf-16"))
        assert set(weighted(dataset, 0, "w.csv", encoding="utf-16").records_at(np.arange(20))) == {
            0
        }
    put("w.csv", "name,weight\nёж/0.jpg,0\nкит/0.jpg,1\n")
    with pytest.raises(UserError, match="taken in order"):
        weighted(dataset, 0, "w.csv")


@pytest.mark.parametrize("values", [np.arange(12) / 4 - 1, np.arange(101) * 997])
def test_a_continuous_column_is_numbers_or_classes_as_asked(values):
    numbers, classes = advice(manifest, labelled(values))
    assert manifest("a.csv", **numbers).targets.tolist() == values.tolist()
    assert len(manifest("a.csv", **classes).classes) == len(values)


def test_whole_numbers_that_may_be_amounts_are_noted():
    assert "read as 30 classes" in notes(manifest(labelled(range(20, 50))))
    assert not manifest(labelled(range(30))).plan_notes


def test_numbers_come_from_several_columns_or_a_list():
    put("a.csv", "path;Weight;size\n1.png;-1.200,5;3\n2 b.png;0,25;4\n")
    keys = {"label_column": ["size", "weight"]}
    dataset = manifest("a.csv", **keys, **advice(manifest, "a.csv", **keys)[0])
    assert dataset[0][1].tolist() == [3, -1200.5] and dataset.weights is None
    put("a.jsonl", json.dumps({"path": "1.png", "label": [3, -1200.5]}))
    assert manifest("a.jsonl", label_type="number").targets.tolist() == [[3, -1200.5]]
    for cell, cause in (("NaN", "not a number"), ("1,200", "thousands"), ("", "no label")):
        with pytest.raises(UserError, match=f"line 3.*{cause}"):
            manifest(labelled([1, cell]), label_type="number")


@pytest.mark.parametrize("join", ["|".join, "; ".join, ",".join, str])
def test_several_labels_in_a_cell_are_a_set_or_a_class_as_asked(join):
    sets, classes = advice(manifest, labelled(map(join, [["b", "a"], ["a"], ["b"]])))
    assert manifest("a.csv", **sets).targets.tolist() == [[1, 1], [1, 0], [0, 1]]
    assert len(manifest("a.csv", **classes).classes) == 3


def test_a_key_says_whether_spaces_separate_labels():
    assert "If each word is a label" in notes(manifest(labelled(["b a", "a", "b"])))
    offered = advice(manifest, labelled(["b a", "a", ""]), label_type="multi_label")
    found = [manifest("a.csv", label_type="multi_label", **keys) for keys in offered]
    assert [each.classes for each in found] == [["a", "b"], ["a", "b a"]]
    assert found[0].targets.tolist() == [[1, 1], [1, 0], [0, 0]]


def test_label_sets_come_from_flags_or_from_a_row_for_each_label():
    put("flags.csv", "path,a,b\n1.png,1,TRUE\n2 b.png,0,1.0\n")
    put("rows.csv", "path,label\n1.png,a\n2 b.png,b\n1.png,b\n")
    for name, columns in (("flags.csv", ["a", "b"]), ("rows.csv", None)):
        dataset = manifest(name, label_type="multi_label", label_column=columns)
        assert dataset.classes == ["a", "b"] and dataset.targets.tolist() == [[1, 1], [0, 1]]
        assert Path(dataset.name_of(1)).name == "2 b.png"
    [keys] = advice(manifest, labelled([[0, 1, 1]]), label_type="multi_label")
    assert manifest("a.csv", **keys).targets.tolist() == [[0, 1, 1]]


def test_a_point_among_decimal_commas_is_not_taken_for_a_decimal():
    with pytest.raises(UserError, match=r"line 2: 2\.000 could be a decimal or thousands"):
        manifest(labelled(["2.000", "1,5"]), label_type="number")
    assert manifest(labelled(["2000", "1,5"]), label_type="number").targets.tolist() == [2000, 1.5]
    assert manifest(labelled(["2.125", "1.5"]), label_type="number").targets.tolist() == [
        2.125,
        1.5,
    ]


def test_a_row_of_totals_is_no_record():
    put("a.csv", "id,target\n1,1.5\n2 b,2\nTotal,3.5\n")
    [skip] = advice(manifest, "a.csv", label_type="number")
    assert manifest("a.csv", label_type="number", **skip).targets.tolist() == [1.5, 2]
