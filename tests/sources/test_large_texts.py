"""A text of any size gets the tokenizer's own tokens, in memory that does not grow with it."""

import random
import tracemalloc
from pathlib import Path

import pytest

from evenstep.errors import UserError
from evenstep.sources import manifest, tokens
from evenstep.sources.formats import text
from evenstep.sources.text import text_tables, token_writer
from evenstep.sources.text.tokenizer import has_identity, identity_of, load_tokenizer
from support.files import class_folders, put

WORDS = ["the", "cat's", "naïve", "1234567", "New York", "猫が", "x_y", "\n\n", "  ", "...", "</s>"]


def prose(words, seed=0):
    draws = random.Random(seed)
    return "".join(draws.choice(WORDS) + draws.choice(["", " ", " ", ",\n"]) for _ in range(words))


def trained(kind):
    """As GPT-2, Llama 2 and BERT have them. Llama's merges run across words."""
    transformers, library = map(pytest.importorskip, ("transformers", "tokenizers"))
    special = {
        "special_tokens": ["<s>", "</s>", "<unk>"],
        "vocab_size": 400,
        "show_progress": False,
    }
    if kind == "bert":
        own = library.Tokenizer(library.models.WordPiece(unk_token="<unk>"))
        own.pre_tokenizer = library.pre_tokenizers.BertPreTokenizer()
        trainer = library.trainers.WordPieceTrainer(**special)
    else:
        own, trainer = (
            library.Tokenizer(library.models.BPE()),
            library.trainers.BpeTrainer(**special),
        )
        cutters = library.pre_tokenizers
        own.pre_tokenizer = (
            cutters.ByteLevel() if kind == "gpt2" else cutters.Metaspace(split=False)
        )
    own.train_from_iterator([prose(200, seed) for seed in range(20)], trainer)
    template = {"gpt2": "$A", "llama": "<s> $A", "bert": "<s> $A </s>"}[kind]
    own.post_processor = library.processors.TemplateProcessing(
        template, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    ends = {"bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=own, **ends).save_pretrained(kind)
    return kind


def all_tokens(dataset):
    return dataset.cache.array("tokens").tolist()


@pytest.mark.parametrize("kind", ["bytes", "gpt2", "llama", "bert"])
def test_a_text_in_parts_has_the_tokens_of_one_call(kind, monkeypatch):
    name = kind if kind == "bytes" else trained(kind)
    for module in (text_tables, token_writer):
        monkeypatch.setattr(module, "BLOCK", 700)
    texts = [" " * 900 + prose(5000) + "a", " " * 2000, prose(5) + "a", prose(3000, 1) + "</s>"]
    for number, each in enumerate(texts):
        put(f"texts/{number}.txt", each)
    tokenizer, expected = load_tokenizer(name), []
    for ids in tokenizer([each for each in texts if each.strip()])["input_ids"]:
        expected += ids + [tokenizer.eos_token_id] * (ids[-1] != tokenizer.eos_token_id)
    assert all_tokens(tokens(name, 8, root="texts")) == expected
    assert all_tokens(tokens(name, 8, documents=texts)) == expected


def test_memory_does_not_grow_with_a_file():
    peaks = []
    for megabytes in (5, 20):
        Path(f"{megabytes}.txt").write_bytes(b"abcdefg " * (megabytes * 2**17))
        tracemalloc.start()
        assert len(tokens("bytes", 2**20, root=f"{megabytes}.txt")) >= megabytes - 1
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl"])
def test_a_line_past_the_limit_is_refused_with_its_place(name, monkeypatch):
    pytest.importorskip("datasets")
    monkeypatch.setattr(text, "LONGEST", 1000)
    put(name, ('{"text": "a"}' if name == "a.jsonl" else "text") + "\n" + "x" * 2000 + "\n")
    for read in (lambda: tokens("bytes", 8, root=name), lambda: manifest(name, "train")):
        with pytest.raises(UserError, match="line 2 is longer than the limit"):
            read()


def test_absurd_sizes_are_refused_with_their_key(refused):
    with pytest.raises(UserError, match=r"dataset\.context=1000000000, but the limit"):
        tokens("bytes", 10**9, documents=["a"])
    class_folders("photos", 2)
    photos = ("plan", "dataset=image_folder", "dataset.root=photos", "batch_size=2")
    assert "augment.size=1000000, but the limit" in refused(*photos, "augment.size=1000000")
    assert "nested too deeply" in refused("plan", "+x=" + "[" * 3000 + "]" * 3000)


def test_token_files_outlive_the_renaming_of_a_tokenizers_class():
    tokenizer = load_tokenizer(trained("gpt2"))
    name = type(tokenizer).__name__.removesuffix("Fast")
    assert has_identity(tokenizer, identity_of(tokenizer, f"{name}Fast"))
    assert not has_identity(load_tokenizer(trained("bert")), identity_of(tokenizer))
