"""Pretrained weights straight into shards, DPO and buckets, on two ranks against one."""

import math

import pytest
import torch

import evenstep
from support.chats import chat_tokenizer, tiny_model, turns, write_rows
from support.runs import column, summary, weights
from toys.ranks import own_on_ranks

pytest.importorskip("transformers")
pytest.importorskip("peft")

RUN = (
    "accept=[sums]",
    "model.name=base",
    "launch.device=cpu",
    "loader.workers=0",
    "schedule.log_every=1batch",
)
RUN += (
    "optimizer=sgd",
    "optimizer.lr=0.05",
    "lr=constant",
    "schedule.length=3batches",
    "batch_size=3",
)
FSDP = ("parallel=fsdp", "parallel.blocks=LlamaDecoderLayer")
SFT = ("experiment=sft", *RUN, "dataset.root=chats.jsonl", "dataset.context=400")
LORA = "model.lora={r:2}"


@pytest.mark.parametrize("kind", ["llama", "gemma"])  # the second computes a buffer in its type
def test_weights_that_stay_in_their_files_give_the_model_that_is_loaded_whole(kind):
    chat_tokenizer("base")
    plain = tiny_model(
        "base",
        kind,
        torch.bfloat16,
        tie_word_embeddings=True,
        hidden_size=24,
        num_key_value_heads=2,
    )
    write_rows("chats.jsonl", [{"messages": turns("a", "b")}])
    model = evenstep.build(*SFT, "batch_size=1", "parallel.meta_init=true").model
    ids = torch.arange(200)[None]
    assert model(ids).logits.equal(plain(ids).logits) and model.has_plain_head
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.slow
def test_two_ranks_give_the_losses_of_one(cli):
    chat_tokenizer("base")
    tiny_model("base", dtype=torch.bfloat16, vocab_size=50_000)  # so that the loss goes in chunks
    write_rows(
        "chats.jsonl",
        [{"messages": turns(f"{n}?", "yes " * n), "text": "ab" * n} for n in range(1, 30)],
    )
    write_rows(
        "pairs.jsonl",
        [{"prompt": f"{n}", "chosen": "yes " * (n + 40), "rejected": "no"} for n in range(12)],
    )
    overrides = {
        "sft": (*SFT, "model.tokenizer=null"),
        "lora": (*SFT, "model.tokenizer=null", LORA, "parallel.meta_init=true"),
        "dpo": (
            "experiment=dpo",
            *RUN,
            "model.tokenizer=null",
            "dataset.root=pairs.jsonl",
            "parent.run=one/sft",
        ),
        "buckets": (
            *RUN,
            "model=huggingface",
            "model.tokenizer=null",
            "task=causal_lm",
            "exact=true",
            "dataset=huggingface",
            "dataset.root=chats.jsonl",
            "dataset.text_column=text",
            "dataset.tokenizer=base",
            "dataset.token_budget=100",
        ),
    }
    for name, own in overrides.items():
        cli("train", *own, "launch.nproc=1", f"hydra.run.dir=one/{name}")
    jobs = {name: own if name == "buckets" else (*own, *FSDP) for name, own in overrides.items()}
    jobs["sft"] += ("parallel.meta_init=true",)
    jobs["dpo"] += ("+callbacks.stop._target_=toys.own.StopAt", "+callbacks.stop.step=2")
    jobs["broken"] = jobs["broken+"] = jobs.pop("dpo")
    jobs["fork"] = (*jobs["lora"], "parent.run=one/lora", "parent.take=weights")
    own_on_ranks(2, jobs)
    for name, two in {"sft": "sft", "lora": "lora", "dpo": "broken"}.items():
        assert column(two, "train/loss") == pytest.approx(
            column(f"one/{name}", "train/loss"), rel=1e-4
        )
        torch.testing.assert_close(weights(two), weights(f"one/{name}"), atol=1e-5, rtol=1e-4)
    assert column("broken", "train/loss")[0] == pytest.approx(math.log(2))
    assert column("fork", "val/loss")[0] == pytest.approx(
        column("one/lora", "val/loss")[-1], rel=1e-5
    )
    assert summary("buckets")["weights_hash"] == summary("one/buckets")["weights_hash"]
