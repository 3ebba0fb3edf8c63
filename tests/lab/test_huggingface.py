"""transformers' models and their tasks, with tiny models that are made on the spot."""

import json
import random
from pathlib import Path

import pytest
import torch

import evenstep
from evenstep.sources import tokens
from support.files import put
from support.runs import assert_same_run, checkpoint, column, recipe, stops_broken_at, summary
from support.texts import word_tokenizer

from evenstep_lab.huggingface import CausalLM, transformers_model

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytest.importorskip("datasets")

WORDS = [f"w{number}" for number in range(20)]
NO_DROPOUT = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
TINY = {
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, **NO_DROPOUT},
    "llama": {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    },
    "distilbert": {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2},
}
RUN = ("launch=cpu", "loader.workers=0", "schedule.log_every=1batch")


def pretrained(kind, head="causal_lm"):
    torch.manual_seed(0)
    transformers_model(kind, head, 2, False, TINY[kind] | {"vocab_size": 22}).save_pretrained(
        "tiny"
    )
    draws = random.Random(0)
    texts = [" ".join(draws.choices(WORDS[n % 2 :: 2], k=draws.randint(2, 7))) for n in range(80)]
    rows = [
        json.dumps({"text": text, "label": ["even", "odd"][n % 2]}) for n, text in enumerate(texts)
    ]
    put("texts.jsonl", "\n".join(rows))
    return f"model.name={word_tokenizer('tiny', WORDS)}", "dataset.root=texts.jsonl"


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_packed_row_gives_each_document_the_logits_that_it_has_alone(kind):
    model = transformers_model(
        kind, pretrained=False, config=TINY[kind] | {"vocab_size": 257}
    ).eval()
    texts = ["one", "and two", "3"]
    batch = tokens("bytes", 16, documents=texts, packing="documents").gather([0])
    packed = CausalLM().logits(model, batch)[0, :14].split([4, 8, 2])
    for text, logits in zip(texts, packed, strict=True):
        torch.testing.assert_close(logits, model(torch.tensor([[*text.encode(), 256]])).logits[0])


def test_the_losses_are_those_of_hugging_faces_trainer(cli):
    overrides = (
        *pretrained("gpt2"),
        "dataset=huggingface",
        "model=huggingface",
        "task=causal_lm",
        *RUN,
    )
    overrides += (
        "dataset.text_column=text",
        "dataset.tokenizer=tiny",
        "batch_size=8",
        "lr=constant",
    )
    overrides += (
        "optimizer=adamw",
        "optimizer.weight_decay=0",
        "clip_grad_norm=1",
        "sampler=sequential",
    )
    cli("train", *overrides, "micro_batch_size=3", "schedule.length=10batches", "hydra.run.dir=run")

    built = evenstep.build(*overrides)
    batches = [built.batch(step) for step in range(1, 11)]
    for each in batches:
        each["labels"] = each["input_ids"].masked_fill(each["attention_mask"] == 0, -100)
        each["labels"][:, 0] = -100  # never predicted, but Trainer would count it for GPT-2
    options = {
        "learning_rate": 1e-3,
        "lr_scheduler_type": "constant",
        "max_steps": 10,
        "use_cpu": True,
    }
    options |= {"per_device_train_batch_size": 1, "logging_steps": 1, "save_strategy": "no"}
    losses = []

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(batches, None)

        def training_step(self, *arguments):
            losses.append(super().training_step(*arguments))
            return losses[-1]

    Trainer(
        built.model, transformers.TrainingArguments("out", **options), train_dataset=batches
    ).train()
    assert column("run", "train/loss") == pytest.approx(list(map(float, losses)), abs=1e-5)


@pytest.mark.slow
def test_lora_saves_only_what_it_trains_resumes_and_exports(cli, refused):
    overrides = (
        *pretrained("gpt2"),
        recipe("lora"),
        "dataset=tokens",
        "dataset.context=16",
        *RUN,
    )
    overrides += (
        "dataset.val_fraction=0.2",
        "schedule.length=6batches",
        "task.prompts=[w1]",
        "ema_decay=0.5",
    )
    overrides += stops_broken_at(3)
    assert "1,024 trainable" in cli("train", *overrides, "hydra.run.dir=run").out
    assert all("lora" in name for name in [*checkpoint("run")["model"], *checkpoint("run")["ema"]])
    assert Path("run/media/samples/00000006.txt").read_text().startswith("w1")
    cli("train", *overrides, "hydra.run.dir=broken", status=75)
    cli("resume", "broken")
    assert_same_run("broken", "run")
    scores = json.loads(cli("eval", "run", "--json").out)
    assert scores["val/perplexity"] == pytest.approx(summary("run")["last"]["val/perplexity"])
    cli("fork", "run", "schedule.length=7batches", "hydra.run.dir=fork")

    cli("export", "run", "--format=huggingface", "--out=exported")
    ids = transformers.AutoTokenizer.from_pretrained("exported")("w1 w3", return_tensors="pt")[
        "input_ids"
    ]
    logits = transformers.AutoModelForCausalLM.from_pretrained("exported")(ids).logits
    torch.testing.assert_close(logits, evenstep.load("run")(ids).logits)
    assert not logits.allclose(transformers_model("tiny")(ids).logits, atol=1e-4)

    evenstep.load("run").save_pretrained("adapter")
    adapted = peft.PeftModel.from_pretrained(transformers_model("tiny"), "adapter")
    torch.testing.assert_close(adapted(ids).logits, logits)

    transformers_model(
        "gpt2", pretrained=False, config=TINY["gpt2"] | {"vocab_size": 22}
    ).save_pretrained("tiny")
    assert "is not the one that it was trained with" in refused("eval", "run")


def test_a_pretrained_model_refuses_another_vocabulary(cli, refused):
    plan = "plan", *pretrained("gpt2"), "model=huggingface", "task=causal_lm", "dataset=tokens"
    plan += "dataset.context=8", "batch_size=2"
    fix = f"dataset.tokenizer={Path('tiny').absolute()}"
    assert f"Set {fix}" in refused(*plan)
    assert "target_modules=all-linear" in refused(*plan, fix, "model.lora={target_modules:[q]}")
    assert f"by {fix}" in cli(*plan, fix).out


def test_the_classification_recipe_learns_and_exports_its_classes(cli):
    overrides = (
        *pretrained("distilbert", "classification"),
        recipe("text_classification"),
        *RUN,
    )
    cli("train", *overrides, "optimizer.lr=0.01", "schedule.length=10epochs", "hydra.run.dir=run")
    assert summary("run")["best"]["val/accuracy"] == 1
    cli("export", "run", "--format=huggingface", "--out=exported")
    assert transformers.pipeline("text-classification", "exported")("w1 w3 w5")[0]["label"] == "odd"


@pytest.mark.slow
def test_the_gpt_recipe_scores_each_source(cli):
    small = ("model.config.hidden_size=16", "model.config.num_hidden_layers=1", "task.new_tokens=2")
    cli("train", recipe("gpt"), *small, "debug=smoke", *RUN, "hydra.run.dir=run")
    last = summary("run")["last"]
    assert (
        last["tokens"] == 4 * 8 * 64
        and last["val/prose/perplexity"] != last["val/code/perplexity"] < 257
    )


def test_a_decoder_classifier_can_recompute_its_blocks(cli):
    overrides = (*pretrained("llama", "classification"), recipe("text_classification"), *RUN)
    overrides += ("schedule.length=3batches", "parallel.blocks=LlamaDecoderLayer")
    for name, recomputes in {"plain": False, "run": True}.items():
        cli(
            "train",
            *overrides,
            f"parallel.activation_checkpointing={recomputes}",
            f"hydra.run.dir={name}",
        )
    assert summary("run")["weights_hash"] == summary("plain")["weights_hash"]
