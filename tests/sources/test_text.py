"""`dataset=tokens` and `dataset=huggingface`, on local files."""

import json
from pathlib import Path

import pytest

from evenstep import UserError
from evenstep.sources import huggingface, load_tokenizer, pad, tokens
from evenstep.sources.text import token_cache
from support.files import encoded, photo, put
from support.runs import assert_same_run, summary
from support.texts import word_tokenizer

datasets = pytest.importorskip("datasets")

END = [256]
TEXTS = ["one", "", "thrée", "NA", "a longer one", "six"]


def jsonl(path, **columns):
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return str(put(path, "".join(json.dumps(row) + "\n" for row in rows)))


def test_stream_rows_are_the_joined_documents():
    rows = tokens("bytes", 4, root=jsonl("texts.jsonl", text=TEXTS))
    joined = [token for text in TEXTS if text for token in [*text.encode(), *END]]
    found = [token for row in range(len(rows)) for token in rows[row]["input_ids"].tolist()]
    assert found == joined[: len(joined) // 4 * 4] and "1 empty" in rows.plan_notes[-1]


def test_packed_rows_hold_whole_documents_and_learn_no_prompt():
    root = jsonl("texts.jsonl", question=["ab", "c", "de"], text=["x", "yz", "w"])
    rows = tokens("bytes", 9, root=root, prompt_column="question", packing="documents")
    assert {name: each.tolist() for name, each in rows[0].items()} == {
        "input_ids": [*b"abx", 256, *b"cyz", 256, 0],
        "position_ids": [0, 1, 2, 3, 0, 1, 2, 3, 0],
        "labels": [-100, -100, *b"x", 256, -100, *b"yz", 256, -100],
    }
    assert len(rows) == 2


def test_a_document_longer_than_a_row_is_refused_cut_or_left_out():
    def packed(rule):
        rows = tokens("bytes", 8, documents=TEXTS, packing="documents", too_long=rule)
        return [
            bytes(row["input_ids"].clamp(max=255).tolist())
            for row in map(rows.__getitem__, range(len(rows)))
        ]

    with pytest.raises(UserError, match=r"(?s)1 document.*context=13.*too_long"):
        packed("refuse")
    assert b"a longer" in packed("truncate") and b"lo" not in b"".join(packed("skip"))


def test_the_cache_survives_an_interruption_and_follows_the_files_and_the_tokenizer(monkeypatch):
    monkeypatch.setattr(token_cache, "PIECE", 2)
    own, calls = type(load_tokenizer("bytes")), []
    tokenize = own.__call__

    def counting(self, texts, **options):
        calls.append(texts)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return tokenize(self, texts, **options)

    monkeypatch.setattr(own, "__call__", counting)
    root = jsonl("texts.jsonl", text=TEXTS)
    with pytest.raises(KeyboardInterrupt):
        tokens("bytes", 4, root=root)
    first = tokens("bytes", 4, root=root)
    assert tokens("bytes", 2, root=root).content_id == first.content_id and len(calls) == 4
    assert first.tokens.tolist() == tokens("bytes", 4, documents=TEXTS).tokens.tolist()
    assert (
        tokens("bytes", 4, root=jsonl("texts.jsonl", text=TEXTS[::-1])).content_id
        != first.content_id
    )

    before = tokens(word_tokenizer("words", ["one", "six"]), 2, root=root).tokens.tolist()
    Path("elsewhere").mkdir(), monkeypatch.chdir("elsewhere")  # where it is loaded anew
    root = f"../{root}"
    assert (
        tokens(word_tokenizer("../words", ["six", "one"]), 2, root=root).tokens.tolist() != before
    )


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"text_column": "txt"}, "Did you mean text?"),
        ({"text_column": "none"}, "fill no row"),
        ({"text_column": "n"}, "not text"),
    ],
)
def test_a_missing_empty_or_wrong_column_is_named(options, said):
    root = jsonl("texts.jsonl", text=["a", "b"], none=["", None], n=[1, 2])
    with pytest.raises(UserError, match=said):
        tokens("bytes", 2, root=root, **options)


@pytest.mark.parametrize("other", ["Good", "good."])
def test_two_spellings_of_a_label_are_two_classes_only_if_listed(other):
    root = jsonl("texts.jsonl", text=["a", "b"], label=["good", other])
    keys = {"root": root, "text_column": "text", "label_column": "label", "tokenizer": "bytes"}
    with pytest.raises(UserError, match="holds both"):
        huggingface("train", **keys)
    assert huggingface("train", **keys, classes=["good", other]).targets.tolist() == [0, 1]


def test_files_are_told_apart_by_their_names():
    for name in ("train-1", "train-2", "valid"):
        put(f"data/{name}.txt", name)
    assert bytes(tokens("bytes", 2, "val", root="data").tokens[:-1].tolist()) == b"valid"
    assert tokens("bytes", 2, "test", root="data") is None
    put("data/eval.txt", "x")
    with pytest.raises(UserError, match=r"dataset\.splits"):
        tokens("bytes", 2, root="data")
    assert len(tokens("bytes", 8, root="data", splits={"train": "train*"})) == 2


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_every_format_gives_the_same_items(kind):
    columns = {"text": ["NA", "é, b", "007"], "label": ["10", "9", "10"]}
    put("data.csv", '\ufefftext,label\r\nNA,10\r\n"é, b",9\r\n007,10\r\n')
    jsonl("data.jsonl", **columns), datasets.Dataset.from_dict(columns).to_parquet("data.parquet")
    options = {
        "root": f"data.{kind}",
        "text_column": "text",
        "label_column": "label",
        "tokenizer": "bytes",
    }
    table = huggingface("train", **options)
    assert (table.classes, table.targets.tolist(), table.lengths.tolist()) == (
        ["9", "10"],
        [1, 0, 1],
        [2, 5, 3],
    )
    assert list(huggingface("train", **options, streaming=True, classes=["9", "10"])) == [
        table[n] for n in range(3)
    ]
    batch = pad([table[0], table[2]])
    assert (
        batch["input_ids"].tolist() == [[*b"NA", 0], [*b"007"]]
        and batch["attention_mask"].sum() == 5
    )


@pytest.mark.parametrize("streaming", [[], ["dataset.streaming=true", "dataset.lanes=2"]])
def test_images_with_class_labels_train_and_resume(cli, streaming):
    features = datasets.Features(
        image=datasets.Image(), label=datasets.ClassLabel(names=["b", "a"])
    )
    Path("data").mkdir()
    for seed, name in enumerate(["train-0", "train-1", "validation"]):
        images = [{"bytes": encoded(photo([seed, n], tint=n % 2))} for n in range(12)]
        rows = datasets.Dataset.from_dict({"image": images, "label": [0, 1] * 6}, features)
        rows.to_parquet(f"data/{name}.parquet")
    overrides = "dataset=huggingface dataset.root=data dataset.image_column=image augment=imagenet"
    overrides += " dataset.label_column=label augment.size=8 batch_size=4 schedule=by_batches"
    overrides += " schedule.length=30batches +callbacks.stop._target_=toys.own.StopAt"
    overrides += " +callbacks.stop.step=7 loader.workers=0 launch=cpu sampler.buffer=4"
    assert "b, a" in cli("train", *overrides.split(), *streaming, "hydra.run.dir=run").out
    assert summary("run")["last"]["val/accuracy"] == 1
    cli("train", *overrides.split(), *streaming, "hydra.run.dir=broken", status=75)
    cli("resume", "broken")
    assert_same_run("broken", "run")
