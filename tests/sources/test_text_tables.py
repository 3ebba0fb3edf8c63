import csv
import gzip
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from evenstep import UserError
from evenstep.sources import huggingface, image_folder, manifest, pad, tar_shards, tokens
from support.files import advice, class_folders, encoded, photo, put, tar
from support.texts import word_tokenizer

datasets = pytest.importorskip("datasets")

AWKWARD = [
    " lead",
    "trail  ",
    '"Jaws" it is not',
    '"left open',
    'a 12" record',
    "007",
    "2021-03-10",
]


def table(root, split="train", **keys):
    keys = {"text_column": "text", "label_column": "label", "tokenizer": "bytes"} | keys
    return huggingface(split, root=root, **keys)


def texts(dataset):
    items = (
        dataset if hasattr(dataset, "__iter__") else map(dataset.__getitem__, range(len(dataset)))
    )
    return [bytes(item["input_ids"]).decode() for item in items]


def documents(rows):
    flat = torch.cat([rows[n]["input_ids"] for n in range(len(rows))]).tolist()
    return "".join(chr(each) if each < 256 else "|" for each in flat if each).split("|")[:-1]


def write(name, rows, **options):
    with Path(name).open("w", newline="") as file:
        csv.writer(file, **options).writerows(rows)


def jsonl(name, rows):
    return put(name, "".join(json.dumps(row) + "\n" for row in rows))


def test_every_format_gives_the_texts_to_the_letter():
    rows = [(text, n % 2) for n, text in enumerate([*AWKWARD, "word " * 40_000])]
    write("a.csv", [("text", "label"), *rows])
    put("a.tsv", "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows))
    objects = [{"text": text, "label": label} for text, label in rows]
    put("a.jsonl.gz", gzip.compress(jsonl("a.jsonl", objects).read_bytes()))
    put("a.json", json.dumps(objects, indent=1))
    for name in ("a.csv", "a.tsv", "a.jsonl", "a.jsonl.gz", "a.json"):
        dataset = table(name)
        assert texts(dataset) == [text for text, _ in rows], name
        assert dataset.targets.tolist() == [label for _, label in rows]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_string_that_looks_like_a_date_is_a_string(streaming):
    dates = [f"2021-03-{day}" for day in range(10, 20)]
    jsonl("dates.jsonl", [{"text": each} for each in dates])
    assert texts(table("dates.jsonl", label_column=None, streaming=streaming)) == dates


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_plainly_quoted_tsv_is_refused_until_a_key_says_which(quoting):
    rows = [("text", "label"), ('say "hi"', "a"), ("two\nlines", "b")]
    write("a.tsv", rows, delimiter="\t", quoting=quoting)
    first, _ = advice(table, "a.tsv")
    assert texts(table("a.tsv", **first)) == ['say "hi"', "two\nlines"]


def test_header_delimiter_and_encoding_are_stated():
    put("a.csv", "\n".join(["да;хороший, очень", "нет;плохой"]).encode("cp1251"))
    keys = {}
    for key, value in {"encoding": "cp1251", "delimiter": ";", "header": ["label", "text"]}.items():
        with pytest.raises(UserError, match=f"dataset.{key}"):
            table("a.csv", **keys)
        keys[key] = value
    assert texts(table("a.csv", **keys)) == ["хороший, очень", "плохой"]
    rows = tokens("bytes", 64, root="a.csv", packing="documents", **keys)
    assert rows.cache.facts["documents"] == 2


@pytest.mark.parametrize(
    ("content", "place"),
    [
        ('text,label\nok,a\n"open,b\nmore,a\n', "line 3"),
        ('text,label\n"two\nlines",a\none,two,three\n', "line 4"),
        ("text,label\nok,a\n\nfine,\n", "line 4"),
        ("text,label\nok,a\n,b\n", "line 3"),
    ],
)
def test_a_message_about_a_row_names_its_file_and_line(content, place):
    put("bad.csv", content)
    with pytest.raises(UserError, match=f"bad.csv, {place}"):
        table("bad.csv")


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_a_split_column_is_followed(name):
    splits = ["train", "dev", "train", "test", "Train"]
    rows = [{"text": f"t{n}", "label": n % 2, "split": each} for n, each in enumerate(splits)]
    rows[2]["label"] = 1
    whole = datasets.Dataset.from_list(rows)
    {"a.csv": whole.to_csv, "a.jsonl": whole.to_json, "a.parquet": whole.to_parquet}[name](name)
    for split, expected in {"train": ["t0", "t2", "t4"], "val": ["t1"], "test": ["t3"]}.items():
        assert texts(table(name, split)) == expected
        assert texts(table(name, split, streaming=True, classes=["0", "1"])) == expected
        assert documents(tokens("bytes", 16, split, root=name, packing="documents")) == expected
    assert (
        len(table(name, split_column=False)) == 5 and table(name, "val", split_column=False) is None
    )


def test_a_split_column_of_another_name_is_asked_about():
    put("a.csv", "text,label,part\na,0,train\nb,1,train\nc,0,test\n")
    follow, ignore = advice(table, "a.csv")
    assert [len(table("a.csv", **keys)) for keys in (follow, ignore)] == [2, 3]


@pytest.mark.parametrize("test", ["text\nc\n", "text,label\nc,\n"])
def test_an_unlabelled_test_file_is_no_error(test):
    put("data/train.csv", "text,label\na,0\nb,1\n"), put("data/test.csv", test)
    assert table("data", "test") is None
    class_folders("set", 1, ["a"])
    (
        put("set/train.csv", "path,label\na/0.jpg,0\n"),
        put("set/test.csv", test.replace("text", "path")),
    )
    assert len(manifest("set")) == 1 and manifest("set", "test") is None


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_no_cache_serves_an_old_files_rows(name):
    for word in ("old", "new"):
        rows = datasets.Dataset.from_list([{"text": word, "label": 0}])
        (rows.to_json if name == "a.jsonl" else rows.to_parquet)(name)
        os.utime(name, (315532800, 315532800))
        assert texts(table(name)) == [word]
        assert documents(tokens("bytes", 8, root=name, packing="documents")) == [word]


def test_classes_reorder_a_class_label_column_and_never_rename_it():
    rows = datasets.Dataset.from_dict({"text": ["bad", "good"], "label": [0, 1]})
    rows.cast_column("label", datasets.ClassLabel(names=["neg", "pos"])).to_parquet("a.parquet")
    assert table("a.parquet", classes=["pos", "neg"]).targets.tolist() == [1, 0]
    with pytest.raises(UserError, match="another order"):
        table("a.parquet", classes=["awful", "fine"])


def test_markdown_is_data_and_a_readme_is_not():
    for name in ("a.md", "b.txt", "README.md", "LICENSE.txt", "prepare.py"):
        put(f"corpus/{name}", name)
    assert documents(tokens("bytes", 32, root="corpus", packing="documents")) == ["a.md", "b.txt"]
    put("corpus/c.pdf", "%PDF")
    with pytest.raises(UserError, match=r"c\.pdf"):
        tokens("bytes", 32, root="corpus")


def test_no_text_is_cut_unless_a_key_says_so():
    from transformers import AutoTokenizer

    folder = word_tokenizer("words", ["a"])
    AutoTokenizer.from_pretrained(folder, model_max_length=20).save_pretrained(folder)
    put("a.csv", f"text,label\n{'a ' * 20},0\n")
    assert len(table("a.csv", tokenizer=folder)[0]["input_ids"]) == 20
    put("b.csv", f"text,label\na,0\n{'a ' * 21},0\n")
    (cut,) = advice(table, "b.csv", tokenizer=folder)
    assert len(table("b.csv", tokenizer=folder, **cut)[1]["input_ids"]) == 20


def test_a_split_document_has_each_of_its_tokens_predicted_once():
    given = ["".join(map(chr, range(33, 33 + size))) for size in (3, 7, 8, 14, 15, 40)]
    rows = tokens("bytes", 8, documents=given, packing="documents", too_long="split")
    labels = torch.cat([rows[n]["labels"] for n in range(len(rows))])
    assert labels[labels >= 0].tolist() == [t for each in given for t in [*each.encode()[1:], 256]]


@pytest.mark.parametrize("too_long", ["truncate", "split"])
def test_an_example_that_would_lose_its_answer_is_refused(too_long):
    jsonl("a.jsonl", [{"prompt": "x" * 20, "text": "yes"}])
    keys = {
        "root": "a.jsonl",
        "prompt_column": "prompt",
        "packing": "documents",
        "too_long": too_long,
    }
    longer = advice(tokens, "bytes", 16, **keys)[0]
    assert bytes(tokens("bytes", **longer, **keys)[0]["labels"][20:23].tolist()) == b"yes"


def test_a_start_token_is_not_doubled():
    from tokenizers import processors
    from transformers import AutoTokenizer

    made = AutoTokenizer.from_pretrained(word_tokenizer("words", ["<s>", "a"]), bos_token="<s>")
    made.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 2)]
    )
    made.save_pretrained("started")
    rows = tokens("started", 6, documents=["<s> a", "a"])
    assert rows[0]["input_ids"].tolist() == [2, 3, 0, 2, 3, 0]


def test_pad_pads_whatever_has_a_value_for_each_token():
    items = [{"input_ids": [5] * n, "labels": [6] * n, "tags": [7] * n, "label": n} for n in (1, 2)]
    assert {name: value.tolist() for name, value in pad(items).items()} == {
        "input_ids": [[5, 0], [5, 5]],
        "attention_mask": [[1, 0], [1, 1]],
        "labels": [[6, -100], [6, 6]],
        "tags": [[7, 0], [7, 7]],
        "label": [1, 2],
    }


def test_photos_in_an_unread_format_or_in_no_split_are_refused():
    class_folders("photos/train", 1), class_folders("photos/val_2024", 1)
    with pytest.raises(UserError, match="val_2024/ would be in no split"):
        image_folder("photos")
    put("photos/train/fox/IMG_1.HEIC", b"x")
    with pytest.raises(UserError, match=r"IMG_1\.HEIC"):
        image_folder("photos/train")


@pytest.mark.parametrize(("dtype", "suffix"), [("uint16", "png"), ("float32", "tif")])
def test_an_image_of_more_than_8_bits_is_refused_and_not_skipped(dtype, suffix):
    Path("scans/a").mkdir(parents=True)
    Image.fromarray(np.full((4, 4), 300, dtype)).save(f"scans/a/0.{suffix}")
    with pytest.raises(UserError, match="more than 8 bits"):
        image_folder("scans", skip_unreadable=True)


def test_an_image_is_not_given_another_records_spare_label():
    image = encoded(photo(0))
    tar("a.tar", [("c.1.jpg", image), ("c.1.cls", b"0"), ("c.2.jpg", image), ("c.3.cls", b"1")])
    with pytest.raises(UserError, match=r"c\.2\.jpg has no label"):
        tar_shards("a.tar")


def test_the_advice_for_a_row_with_no_label_costs_no_data():
    class_folders("photos", 2, ["a"])
    put("a.csv", "path,label\nphotos/a/0.jpg,cat\nphotos/a/1.jpg,\n")
    (keys,) = advice(manifest, "a.csv")
    assert manifest("a.csv", **keys).targets.tolist() == [[1], [0]]
