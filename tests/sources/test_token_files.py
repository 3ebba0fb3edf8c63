"""Token files of other tools, streamed corpora, and buckets by a token budget."""

import struct
from pathlib import Path

import numpy as np
import pytest
import torch

import evenstep
from evenstep import UserError
from evenstep.sources import tokens
from support.chats import write_rows
from support.files import put
from support.runs import assert_same_run, column, read_json

DOCUMENTS = [[*range(n + 2, 2 * n + 5), 256] for n in range(12)]
JOINED = [token for document in DOCUMENTS for token in document]


def llm_c(path, values, magic=20240520, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, 1, len(values)
    put(path, header.tobytes() + np.array(values, dtype).tobytes())


def megatron(path, documents):
    """Each document is two sequences."""
    sizes = np.array([size for each in documents for size in (1, len(each) - 1)], "<i4")
    firsts = np.arange(0, len(sizes) + 1, 2, dtype="<i8")
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 4, len(sizes), len(firsts))
    pointers = 4 * (np.cumsum(sizes, dtype="<i8") - sizes)
    put(
        Path(path).with_suffix(".idx"),
        header + sizes.tobytes() + pointers.tobytes() + firsts.tobytes(),
    )
    put(path, np.concatenate(documents).astype("<i4").tobytes())


WRITERS = {
    "nanoGPT": lambda: [
        put("data/train.bin", np.array(JOINED, "<u2").tobytes()),
        put("data/input.txt", "x"),
    ],
    "llm.c": lambda: [
        llm_c("data/web_train_01.bin", JOINED[:15]),
        llm_c("data/web_train_02.bin", JOINED[15:], 20240801, "<u4"),
    ],
    "Megatron": lambda: megatron("data/corpus_text_document.bin", DOCUMENTS),
    "npy": lambda: [Path("data").mkdir(), np.save("data/train.npy", np.array(JOINED))],
    "OLMo": lambda: put("data/part-0.npy", np.array(JOINED, "<u2").tobytes()),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_every_kind_of_file_gives_its_tokens_and_its_documents(kind):
    WRITERS[kind]()
    rows = tokens("bytes", 7, root="data")
    assert (
        rows.gather(np.arange(len(rows)))["input_ids"].flatten().tolist()
        == JOINED[: len(JOINED) // 7 * 7]
    )
    assert tokens("bytes", 7, "val", root="data") is None
    packed = tokens("bytes", 15, root="data", packing="documents")
    assert packed[0]["input_ids"].tolist() == JOINED[:15]
    assert packed[0]["position_ids"].tolist() == [*range(4), *range(5), *range(6)]
    assert packed[len(packed) - 1]["input_ids"].tolist() == DOCUMENTS[-1]


def test_a_file_with_no_header_has_the_type_that_its_vocabulary_needs():
    put("train.bin", np.arange(70_000, 70_100, dtype="<u4").tobytes())
    assert tokens("ids:70100", 3, root="train.bin")[1]["input_ids"].tolist() == [
        70003,
        70004,
        70005,
    ]
    put("train.bin", np.arange(100, dtype="<u4").tobytes())
    with pytest.raises(UserError, match="seems to hold a wider type"):
        tokens("bytes", 3, root="train.bin")
    assert tokens("ids:100", 3, root="train.bin", dtype="uint32").text_of(1) == {
        "train.bin": "3 4 5"
    }


@pytest.mark.parametrize(
    ("kind", "name", "cut", "said"),
    [
        ("nanoGPT", "train.bin", 1, "no whole number of uint16"),
        ("llm.c", "web_train_02.bin", 4, "by its header it should have"),
        ("Megatron", "corpus_text_document.bin", 4, "document.idx it should have"),
        ("Megatron", "corpus_text_document.idx", 8, "shorter than its header says"),
        ("npy", "train.npy", 8, "was cut"),
    ],
)
def test_a_cut_file_is_named(kind, name, cut, said):
    WRITERS[kind]()
    put(f"data/{name}", Path("data", name).read_bytes()[:-cut])
    with pytest.raises(UserError, match=f"{name} .*{said}"):
        tokens("bytes", 7, root="data")


def test_a_token_beyond_the_vocabulary_is_named_with_its_place():
    WRITERS["nanoGPT"]()
    with pytest.raises(UserError, match=r"train\.bin has the token 256 at place 3"):
        tokens("ids:200", 7, root="data")


MODEL = (
    "model=huggingface",
    "model.name=gpt2",
    "model.pretrained=false",
    "task=causal_lm",
    "launch=cpu",
)
MODEL += ("+model.config={n_embd:8,n_layer:1,n_head:1,vocab_size:257}", "loader.workers=0")
STOPS = ("+callbacks.stop._target_=toys.own.StopAt", "+callbacks.stop.step=5")


def test_a_token_file_is_held_out_of_and_trained_on(cli, refused):
    pytest.importorskip("transformers")
    WRITERS["nanoGPT"]()
    run = (
        "train",
        *MODEL,
        "dataset=tokens",
        "dataset.root=data",
        "dataset.context=4",
        "batch_size=2",
    )
    assert "the model's vocabulary has 200" in refused(*run, "model.config.vocab_size=200")
    cli(*run, "dataset.val_fraction=0.25", "schedule.length=80tokens", "hydra.run.dir=run")
    assert column("run", "tokens")[-1] == 80 and column("run", "val/records") == [
        len(JOINED) // 4 // 4
    ]


def corpus():
    pytest.importorskip("datasets")
    texts = [chr(97 + n) * (n % 7 + 1) * (9 if n == 3 else 1) for n in range(26)]
    write_rows("texts/train-0.jsonl", [{"text": text} for text in texts])
    return texts


@pytest.mark.parametrize("packing", ["stream", "documents"])
def test_a_stream_has_the_rows_of_the_cache_and_goes_on_from_any_of_them(packing):
    corpus()
    keys = {"root": "texts", "packing": packing, "too_long": "split"}
    cached, stream = (tokens("bytes", 10, streaming=each, **keys) for each in (False, True))
    expected = [cached[n] for n in range(len(cached))]
    states = [stream.state_dict() for _ in stream]
    torch.testing.assert_close(list(stream), expected)
    for done, state in enumerate(states, 1):
        resumed, again = (stream.shard(1, 0) for _ in range(2))
        resumed.load_state_dict(state)
        rows = iter(resumed)
        first = [row for _, row in zip(range(1), rows, strict=False)]
        again.load_state_dict(resumed.state_dict())
        torch.testing.assert_close(first + list(again), expected[done:])


@pytest.mark.slow
def test_a_streamed_corpus_counts_in_tokens_and_resumes_to_the_bit(cli):
    pytest.importorskip("transformers")
    write_rows("texts/train-1.jsonl", [{"text": text.upper()} for text in corpus()])
    data = ("dataset=tokens", "dataset.root=texts", "dataset.streaming=true", "dataset.context=8")
    run = (
        *MODEL,
        *data,
        *STOPS,
        "batch_size=4",
        "sampler.buffer=6",
        "schedule=by_batches",
        "schedule.length=384tokens",
    )
    assert "A resume loads its state_dict" in cli("train", *run, "hydra.run.dir=run").out
    cli("train", *run, "loader.workers=2", "hydra.run.dir=broken", status=75)
    cli("resume", "broken")
    assert_same_run("broken", "run")
    assert column("run", "tokens")[-1] == 384
    assert "Position 3" in cli("show", *run, "--step=1").out


def test_buckets_keep_to_the_budget_and_hold_each_text_once(cli, refused):
    pytest.importorskip("transformers")
    texts = corpus()
    data = (
        "dataset=huggingface",
        "dataset.root=texts",
        "dataset.text_column=text",
        "dataset.tokenizer=bytes",
    )
    run = (*MODEL, *data, "dataset.token_budget=40", "batch_size=1", "dataset.val_fraction=0.2")
    built = evenstep.build(*run)
    batches = [built.batch(step) for step in range(1, len(built.train) + 1)]
    assert all(batch["input_ids"].numel() <= 40 for batch in batches) and len(batches) <= 5
    seen = [row[row > 0].tolist() for batch in batches for row in batch["input_ids"]]
    seen += [built.val[n]["input_ids"] for n in range(len(built.val))]
    assert sorted(bytes(each).decode() for each in seen) == texts
    cli("train", *run, "schedule.length=1epoch", "hydra.run.dir=run")
    assert read_json("run/plan.json")["total_steps"] == len(batches)
    assert column("run", "val/records") == [5]
    assert (
        "line 1] a" in cli("show", *run, "dataset.val_fraction=0", "batch_size=5", "--step=1").out
    )
    assert "train/loss" in cli("eval", "run", "--split=train").out
    assert "item 3 alone has a length of 36" in refused(
        "plan", *run, "dataset.token_budget=30", "dataset.val_fraction=0"
    )
    assert "a micro-batch is one bucket" in refused(
        "plan", *run, "batch_size=4", "micro_batch_size=2"
    )
