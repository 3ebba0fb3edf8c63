"""SFT, DPO and the stock tasks, against plain transformers on tiny models."""

import copy
import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import evenstep
from evenstep.sources import tokens
from support.chats import TEMPLATES, TINY, chat_tokenizer, tiny_model, turns, write_rows
from support.runs import assert_same_run, checkpoint, column, recipe, stops_broken_at, summary

from evenstep_lab import chunked_loss
from evenstep_lab.huggingface import CausalLM, transformers_model
from evenstep_lab.own_loss import OwnLoss

transformers = pytest.importorskip("transformers")
pytest.importorskip("datasets")
pytest.importorskip("peft")

RUN = ("model.name=base", "launch=cpu", "loader.workers=0", "schedule.log_every=1batch")
RUN += ("sampler=sequential", "lr=constant", "optimizer.lr=0.01", "optimizer.weight_decay=0")
TALKS = [turns("Hi", "Héllo", "Héllo", "Bye"), turns("One and one?", "2"), turns("a", "b b b")]
PAIRS = [
    {"prompt": f"{n} is", "chosen": " a number" * (n % 2 + 1), "rejected": " no"} for n in range(6)
]


def by_hand(tokenizer, talk, end):
    """The tokens, and labels for each answer with its end, found by its text."""
    text = tokenizer.apply_chat_template(talk, tokenize=False)
    labels = []
    for asked, answer in zip(talk[::2], talk[1::2], strict=True):
        at = text.index(asked["content"]) + len(asked["content"])
        start = text.index(answer["content"] + end, at)
        labels += [-100] * len(tokenizer.encode(text[:start])) + tokenizer.encode(
            answer["content"] + end
        )
        text = text[start + len(answer["content"] + end) :]
    ids = tokenizer.apply_chat_template(talk, return_dict=True)["input_ids"]
    return torch.tensor([ids]), torch.tensor([labels + [-100] * (len(ids) - len(labels))])


@pytest.mark.parametrize("family", TEMPLATES)
def test_sft_has_the_templates_tokens_and_transformers_loss_on_labels_made_by_hand(family):
    template, end = TEMPLATES[family]
    tokenizer, model = chat_tokenizer("base", template), tiny_model("base")
    root = write_rows("chats.jsonl", [{"messages": talk} for talk in TALKS])
    batch = tokens("base", 200, root=root, messages_column="messages").gather([0])
    ids, labels = zip(*(by_hand(tokenizer, talk, end) for talk in TALKS), strict=True)
    length = sum(each.numel() for each in ids)
    assert batch["input_ids"][:, :length].equal(torch.cat(ids, 1))
    assert batch["labels"][:, :length].equal(torch.cat(labels, 1))
    expected = sum(
        model(i, labels=own).loss * (own != -100).sum() for i, own in zip(ids, labels, strict=True)
    )
    loss, weight = CausalLM().loss(transformers_model("base"), batch)
    assert (
        loss.item() == pytest.approx(expected.item(), rel=1e-5)
        and weight == (torch.cat(labels, 1) != -100).sum()
    )


@pytest.mark.parametrize("lora", ["null", "{r:2,target_modules:all-linear}"])
def test_the_sft_recipe_starts_at_that_loss_and_learns(cli, lora):
    tokenizer, model = chat_tokenizer("base"), tiny_model("base")
    write_rows("chats/train.jsonl", [{"messages": talk} for talk in TALKS])
    write_rows("chats/val.jsonl", [{"messages": TALKS[1]}])
    run = (recipe("sft"), *RUN, "dataset.root=chats", "dataset.context=80", "batch_size=2")
    run += (
        f"model.lora={lora}",
        "task.prompts=[Hi]",
        "task.new_tokens=2",
        "schedule.length=3batches",
    )
    assert "Warning" not in cli("train", *run, "hydra.run.dir=run").out
    ids, labels = by_hand(tokenizer, TALKS[1], "<|im_end|>")
    first, *_, last = column("run", "val/loss")
    assert first == pytest.approx(model(ids, labels=labels).loss.item(), rel=1e-5) and last < first
    assert Path("run/media/samples/00000003.txt").read_text().startswith("user\nHi\nassistant\n")
    assert "«2<|im_end|>»" in cli("show", "run", "--step=1").out


def plain_dpo(model, tokenizer, steps):
    reference, losses = copy.deepcopy(model), []
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0)

    def likelihood(model, row, side):
        prompt = tokenizer.encode(row["prompt"])
        ids = torch.tensor([[*prompt, *tokenizer.encode(row[side]), tokenizer.eos_token_id]])
        scores = model(ids).logits[0, len(prompt) - 1 : -1].log_softmax(1)
        return scores.gather(1, ids[0, len(prompt) :, None]).sum()

    def gain(row, side):
        return likelihood(model, row, side) - likelihood(reference, row, side).detach()

    for step in range(steps):
        rows = PAIRS[step % 2 * 3 :][:3]
        margins = torch.stack([gain(row, "chosen") - gain(row, "rejected") for row in rows])
        losses.append(-functional.logsigmoid(0.1 * margins).mean())
        optimizer.zero_grad(), losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    return [loss.item() for loss in losses]


def dpo():
    write_rows("pairs/train.jsonl", PAIRS), write_rows("pairs/val.jsonl", PAIRS[:2])
    return (
        "train",
        recipe("dpo"),
        *RUN,
        "dataset.root=pairs",
        "batch_size=3",
        "schedule.length=4batches",
    )


@pytest.mark.parametrize("logits_in_a_chunk", [2**24, 1])
def test_dpo_takes_the_steps_of_a_plain_loop(cli, monkeypatch, logits_in_a_chunk):
    monkeypatch.setattr(chunked_loss, "_LOGITS_IN_A_CHUNK", logits_in_a_chunk)
    tokenizer, model = chat_tokenizer("base"), tiny_model("base", attention_dropout=0.5)
    assert "Warning" not in cli(*dpo(), "hydra.run.dir=run").out
    losses = column("run", "train/loss")
    assert losses == pytest.approx(plain_dpo(model, tokenizer, 4), abs=2e-4)
    assert losses[0] == pytest.approx(math.log(2)) and losses[-1] < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("lora", ["null", "{r:2}"])
def test_dpo_from_an_earlier_run_keeps_that_reference_once_and_outlives_the_run(cli, refused, lora):
    tokenizer, _ = chat_tokenizer("base"), tiny_model("base")
    write_rows("chats.jsonl", [{"messages": talk} for talk in TALKS])
    sft = (recipe("sft"), *RUN, "dataset.root=chats.jsonl", "dataset.context=80", "batch_size=1")
    cli("train", *sft, f"model.lora={lora}", "schedule.length=3batches", "hydra.run.dir=sft")
    tuned = evenstep.load("sft", "last")
    run = (*dpo(), f"model.lora={lora}", "parent.run=sft", *stops_broken_at(2))
    if lora != "null":
        assert "such as its model.lora" in refused(*run, "model.lora=null")
    cli(*run, "hydra.run.dir=run")
    assert column("run", "train/loss")[0] == pytest.approx(math.log(2))
    if lora == "null":
        assert column("run", "train/loss") == pytest.approx(
            plain_dpo(tuned, tokenizer, 4), abs=2e-4
        )
    stored = torch.load("run/checkpoints/start_model.pth", weights_only=True)["task"]
    assert not checkpoint("run")["task"] and len(stored) == len(checkpoint("run")["model"])
    cli(*run, "hydra.run.dir=broken", status=75)
    cli("replay", "run")
    shutil.rmtree("sft")
    cli("resume", "broken")
    assert_same_run("broken", "run")
    scores = json.loads(cli("eval", "run", "--json").out)
    assert scores["val/loss"] == pytest.approx(summary("run")["best"]["val/loss"])
    cli("export", "run", "--format=huggingface", "--out=out")

    cli("fork", "run", "schedule.length=5batches", "hydra.run.dir=on")
    cli("resume", "run", "schedule.length=5batches")
    assert column("on", "train/loss") == column("run", "train/loss")[-1:]
    cli("fork", "run", "--weights-only", "hydra.run.dir=anew")
    assert column("anew", "train/loss")[0] == pytest.approx(math.log(2))
    Path("run/checkpoints/start_model.pth").unlink()
    assert "start_model.pth, which is missing" in refused("eval", "run")


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_chunked_loss_has_the_value_and_the_gradients_of_the_whole(
    monkeypatch, half, is_frozen
):
    monkeypatch.setattr(chunked_loss, "_LOGITS_IN_A_CHUNK", 1)
    torch.manual_seed(0)
    head, targets = torch.nn.Linear(8, 50).requires_grad_(not is_frozen), torch.randint(50, (301,))
    hidden = torch.randn(301, 8, requires_grad=True)
    inputs = [hidden, *(each for each in head.parameters() if each.requires_grad)]
    with torch.autocast("cpu", torch.bfloat16, half):
        whole = functional.cross_entropy(head(hidden).float(), targets, reduction="sum")
        chunked = [
            chunked_loss.summed_loss(hidden, head, targets),
            chunked_loss.token_losses(hidden, head, targets).sum(),
        ]
    expected = torch.autograd.grad(whole / 3, inputs)
    for loss in chunked:
        torch.testing.assert_close(loss, whole)
        tolerance = 3e-2 if half else 1e-5
        torch.testing.assert_close(
            torch.autograd.grad(loss / 3, inputs), expected, atol=tolerance, rtol=tolerance
        )


@pytest.mark.parametrize(
    ("kind", "changes", "is_chunked"),
    [
        ("llama", {"tie_word_embeddings": True}, True),
        ("gpt2", {}, True),
        ("phi", {}, True),  # its head has a bias
        (
            "gemma2",
            {"head_dim": 8, "num_key_value_heads": 2, "final_logit_softcapping": 1e4},
            False,
        ),
        ("granite", {"logits_scaling": 2.0}, False),
    ],
)
def test_the_loss_goes_in_chunks_only_where_that_is_the_models_own(kind, changes, is_chunked):
    plain = tiny_model("base", kind, vocab_size=50_000, **changes)
    model, ids = transformers_model("base"), torch.randint(50_000, (2, 180))
    sizes = []
    model.get_output_embeddings().register_forward_hook(
        lambda *call: sizes.append(call[2].shape[1])
    )
    loss, weight = CausalLM().loss(model, {"input_ids": ids})
    (loss / weight).backward()
    (expected := plain(ids, labels=ids).loss).backward()
    assert sizes == [1 if is_chunked else 180]
    torch.testing.assert_close(loss / weight, expected)
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)))


def test_a_kernel_for_uneven_lengths_gets_one_row_and_no_mask():
    seen = []

    def attend(module, query, key, value, mask, position_ids, **_options):
        seen.append((len(query), mask))
        starts = (position_ids[0] == 0).nonzero().flatten()[1:].tolist()
        parts = zip(*(each.tensor_split(starts, 2) for each in (query, key, value)), strict=True)
        outputs = [functional.scaled_dot_product_attention(*part, is_causal=True) for part in parts]
        return torch.cat(outputs, 2).transpose(1, 2), None

    transformers.AttentionInterface.register("by_lengths", attend)
    tiny_model("base")
    batch = tokens("bytes", 12, documents=["one", "two", "and three"], packing="documents").gather(
        [0, 1]
    )
    model = transformers_model("base")
    expected = CausalLM().loss(model, batch)
    model.set_attn_implementation("by_lengths")
    model.takes_one_row = True  # as for FlashAttention, which needs a GPU
    torch.testing.assert_close(CausalLM().loss(model, batch), expected)
    assert seen == [(1, None)] * 2


def encoder_tokenizer():
    from tokenizers import processors

    tokenizer = chat_tokenizer("base")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="$A </s>", pair="$A </s> $B:1 </s>:1", special_tokens=[("</s>", 257)]
    )
    names = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer = type(tokenizer)(
        tokenizer_object=tokenizer.backend_tokenizer,
        eos_token="</s>",
        pad_token="<s>",
        mask_token="<|head|>",
        model_input_names=names,
    )
    tokenizer.save_pretrained("base")
    rows = [
        {"text": "abc"[: n % 3 + 1] * 4, "target": "xyz"[n % 3] * (n % 2 + 1), "label": n % 2}
        for n in range(6)
    ]
    write_rows("texts/train.jsonl", rows), write_rows("texts/val.jsonl", rows)
    return tokenizer, {key: [row[key] for row in rows] for key in rows[0]}


def saved(auto, kind, **keys):
    torch.manual_seed(0)
    model = auto.from_config(
        transformers.AutoConfig.for_model(kind, vocab_size=265, pad_token_id=256, **keys)
    )
    model.save_pretrained("base")
    return model.eval()


BERT = TINY | {
    "hidden_dropout_prob": 0,
    "attention_probs_dropout_prob": 0,
    "initializer_range": 0.5,
}
TEXTS = (*RUN, "dataset.root=texts", "batch_size=6", "micro_batch_size=4", "hydra.run.dir=run")


def test_seq2seq_has_the_models_loss_and_generates_its_texts_in_validation(cli):
    tokenizer, table = encoder_tokenizer()
    keys = {
        "d_model": 16,
        "d_ff": 16,
        "d_kv": 8,
        "num_layers": 1,
        "num_heads": 2,
        "dropout_rate": 0,
    }
    model = saved(
        transformers.AutoModelForSeq2SeqLM,
        "t5",
        decoder_start_token_id=256,
        eos_token_id=257,
        **keys,
    )
    cli(
        "train",
        recipe("seq2seq"),
        *TEXTS,
        "task.new_tokens=3",
        "schedule.length=8batches",
        "schedule.validate_every=never",
    )
    batch = tokenizer(
        table["text"],
        text_target=table["target"],
        padding=True,
        return_tensors="pt",
        return_token_type_ids=False,
    )
    labels = batch.pop("labels")
    expected = model(**batch, labels=labels.masked_fill(labels == 256, -100)).loss.item()
    assert [column("run", name)[0] for name in ("train/loss", "val/loss")] == pytest.approx(
        [expected] * 2, rel=1e-5
    )
    generated = evenstep.load("run", "last").generate(**batch, max_new_tokens=3)
    generated = tokenizer.batch_decode(generated, skip_special_tokens=True)
    lines = [",".join(row) for row in zip(table["text"], table["target"], generated, strict=True)]
    assert (
        Path("run/media/val/samples/00000008.csv").read_text("utf-8-sig").splitlines()[1:] == lines
    )
    assert (
        column("run", "val/exact_match")[-1] == sum(map(str.__eq__, generated, table["target"])) / 6
    )


def test_masked_lm_has_the_models_loss_and_masks_that_no_cut_changes(cli):
    encoder_tokenizer()
    model = saved(transformers.AutoModelForMaskedLM, "bert", **BERT)
    run = (recipe("masked_lm"), *TEXTS, "augment.probability=0.5", "schedule.length=1batch")
    cli("train", *run)
    built = evenstep.build(*run)
    batch, whole = (
        built.batch(1),
        evenstep.sources.pad([built.train[n] for n in range(6)])["input_ids"],
    )
    assert column("run", "train/loss")[0] == pytest.approx(model(**batch).loss.item(), rel=1e-5)
    is_chosen = batch["labels"] != -100
    assert torch.where(is_chosen, batch["labels"], batch["input_ids"]).equal(whole)
    assert (
        0.6 < (batch["input_ids"][is_chosen] == 260).float().mean() < 1
        and 257 not in batch["labels"]
    )
    scores = json.loads(cli("eval", "run", "val_batch_size=1", "--json").out)
    assert scores["val/loss"] == pytest.approx(summary("run")["best"]["val/loss"], rel=1e-5)


@pytest.mark.parametrize("task", ["sequence_classification", "huggingface"])
def test_a_pair_of_texts_is_classified_as_the_tokenizer_joins_it(cli, task):
    tokenizer, table = encoder_tokenizer()
    model = saved(transformers.AutoModelForSequenceClassification, "bert", **BERT)
    run = (recipe("text_classification"), *TEXTS, f"task={task}", "dataset.pair_column=target")
    cli("train", *run, "schedule.length=1batch", "schedule.validate_first=true")
    output = model(
        **tokenizer(table["text"], table["target"], padding=True, return_tensors="pt"),
        labels=torch.tensor(table["label"]),
    )
    assert column("run", "train/loss")[0] == pytest.approx(output.loss.item(), rel=1e-5)
    assert (
        column("run", "val/accuracy")[0]
        == (output.logits.argmax(1) == torch.tensor(table["label"])).sum().item() / 6
    )


@pytest.mark.parametrize(
    "head", ["AutoModelForTokenClassification", "question_answering", "causal_lm", "classification"]
)
def test_the_stock_task_gives_the_whole_batchs_loss_however_it_is_cut(head):
    classes = {"AutoModelForTokenClassification": 3, "classification": 1}.get(head)
    model = transformers_model(
        "llama", head, classes, False, TINY | {"vocab_size": 9, "pad_token_id": 0}
    ).eval()
    ids = torch.randint(1, 9, (3, 5), generator=torch.Generator().manual_seed(0))
    labels = {
        "labels": ids.float().mean(1) if classes == 1 else (ids % 3).masked_fill(ids > 5, -100)
    }
    if head == "question_answering":
        labels = {"start_positions": ids[:, 0] % 5, "end_positions": ids[:, 1] % 5}
    batch = {"input_ids": ids, **labels}
    parts = [
        OwnLoss().loss(model, {k: v[part] for k, v in batch.items()})
        for part in (slice(1), slice(1, 3))
    ]
    loss, weight = map(sum, zip(*parts, strict=True))
    torch.testing.assert_close(loss / weight, model(**batch).loss)
