"""Tiny random language models against plain transformers: the first loss, and the export."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import evenstep
from support.runs import column, read_json, summary
from support.texts import word_tokenizer

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

WORDS = list("abcdefghijklmnopqrstuvwxyz")
TEXTS = [
    " ".join(WORDS[start : start + size]) for start, size in [(0, 12), (5, 3), (9, 9), (20, 6)]
]
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = SMALL | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
WINDOW = LLAMA | {"sliding_window": 4}
EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
ZOO = {
    "gpt2": SMALL | dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
    "llama": LLAMA | {"tie_word_embeddings": True},
    "qwen3": LLAMA,
    "opt": SMALL | {"ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.0},
    "gpt_neox": SMALL | {"intermediate_size": 48},
    "mistral": WINDOW,
    "gemma2": WINDOW,
    "gemma3_text": WINDOW,
    "phi3": WINDOW,
    "mixtral": LLAMA | EXPERTS | {"num_local_experts": 4},
    "gpt_oss": WINDOW | EXPERTS | {"num_local_experts": 4},
    "lfm2": LLAMA | {"layer_types": ["conv", "full_attention"]},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "bloom": SMALL,
    "falcon": SMALL | {"alibi": True},
}
DATA = ("dataset.root=texts", "dataset.tokenizer=base", "model=huggingface", "model.name=base")
STEPS = ("schedule=by_batches", "schedule.length=3batches", "schedule.log_every=1batch")
FIXED = ("optimizer=adamw", "optimizer.lr=0.01", "sampler=sequential", "loader.workers=0")
TRAIN = ("train", *DATA, *STEPS, *FIXED, "launch=cpu", "hydra.run.dir=run")
PACKED = ("dataset=tokens", "task=causal_lm", "dataset.packing=documents", "dataset.context=40")
CLASSIFY = (
    *("dataset=huggingface", "dataset.text_column=text", "dataset.label_column=label"),
    *("task=sequence_classification", "model.head=classification", "model.num_classes=2"),
)


@pytest.fixture(autouse=True)
def _texts(_in_a_folder_of_its_own):
    Path("texts").mkdir()
    rows = [{"text": text, "label": ["no", "yes"][n % 2]} for n, text in enumerate(TEXTS)]
    for split in ("train", "val"):
        Path(f"texts/{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    word_tokenizer("base", WORDS)


def saved(kind, auto=transformers.AutoModelForCausalLM, **changes):
    torch.manual_seed(0)
    tokens = {"vocab_size": 28, "pad_token_id": None, "eos_token_id": 0, "bos_token_id": None}
    keys = tokens | {"initializer_range": 0.2} | ZOO.get(kind, SMALL) | changes
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **keys)).eval()
    model.save_pretrained("base")
    return model


@torch.no_grad()
def loss_alone(model, folder="base"):
    """The cross-entropy for a token, with each text in a forward pass of its own."""
    tokenizer, total, count = transformers.AutoTokenizer.from_pretrained(folder), 0, 0
    for text in TEXTS:
        ids = torch.tensor([[*tokenizer(text)["input_ids"], tokenizer.eos_token_id]])
        logits = model.eval()(input_ids=ids, use_cache=False).logits[0, :-1]
        total += functional.cross_entropy(logits, ids[0, 1:], reduction="sum").item()
        count += len(logits)
    return total / count


@torch.no_grad()
def class_loss(model, folder, labels=(0, 1, 0, 1)):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = [model.eval()(torch.tensor([tokenizer(text)["input_ids"]])).logits for text in TEXTS]
    return functional.cross_entropy(torch.cat(rows), torch.tensor(labels)).item()


def exported(cli, auto=transformers.AutoModelForCausalLM):
    assert "not compared" not in cli("export", "run", "--format=huggingface", "--out=out").out
    return auto.from_pretrained("out")


@pytest.mark.parametrize("kind", ZOO)
def test_a_packed_row_has_the_librarys_loss_and_the_export_scores_as_the_run_did(cli, kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    model = saved(kind)
    assert "Warning" not in cli(*TRAIN, *PACKED, "batch_size=1", "schedule.validate_first=true").out
    assert column("run", "val/loss")[0] == pytest.approx(loss_alone(model), rel=1e-5)
    if "output_router_logits" not in ZOO[kind]:
        assert column("run", "train/loss")[0] == pytest.approx(loss_alone(model), rel=1e-5)
    best = summary("run")["best"]["val/loss"]
    assert loss_alone(exported(cli), "out") == pytest.approx(best, rel=1e-4)


@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt_oss"])
def test_the_first_loss_and_gradient_are_the_models_own_with_its_routers(cli, kind):
    model = saved(kind)
    cli(*TRAIN, "dataset=tokens", "task=causal_lm", "dataset.context=13", "batch_size=1")
    ids = torch.tensor([[*range(2, 14), 0]])
    loss = model(ids, labels=ids).loss
    loss.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
    assert column("run", "train/loss")[0] == pytest.approx(loss.item(), rel=1e-5)
    assert column("run", "train/grad_norm")[0] == pytest.approx(norm.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "apart"), [("llama", True), ("mistral", True), ("mixtral", True), ("lfm2", False)]
)
def test_only_a_model_that_leaks_gets_its_documents_unpacked(kind, apart):
    saved(kind, initializer_range=0.02)
    assert evenstep.build(*DATA, *PACKED).model.keeps_documents_apart is apart


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings", "ignore:.*save_embedding_layers")
@pytest.mark.parametrize("target", ["q_proj", "lm_head", "embed_tokens"])
def test_lora_on_a_tied_head_exports_the_model_that_was_scored(cli, target):
    saved("llama")
    cli(*TRAIN, *PACKED, "batch_size=1", f"model.lora={{r:4,target_modules:[{target}]}}")
    best, model = summary("run")["best"]["val/loss"], exported(cli)
    assert loss_alone(model, "out") == pytest.approx(best, rel=1e-4)
    assert model.config.tie_word_embeddings == (target == "q_proj")


def test_a_model_from_scratch_ends_with_its_tokenizers_token(cli):
    config = "+model.config={vocab_size:28,n_embd:8,n_layer:1,n_head:1}"
    cli(*TRAIN, *PACKED, "batch_size=1", "model.name=gpt2", "model.pretrained=false", config)
    assert exported(cli).generation_config.eos_token_id == 0
    assert read_json("out/preprocessing.json")["max_length"] == 40


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_decoder_without_a_pad_token_classifies(cli, kind):
    saved(kind)
    cli(*TRAIN, *CLASSIFY, "batch_size=4", "dataset.max_length=30")
    model = exported(cli, transformers.AutoModelForSequenceClassification)
    best = summary("run")["best"]["val/loss"]
    assert class_loss(model, "out") == pytest.approx(best, rel=1e-4)
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False)
    assert model(**batch, labels=torch.tensor([0, 1, 0, 1])).loss.item() == pytest.approx(
        best, rel=1e-4
    )
    assert tokenizer.model_max_length == 30


@pytest.mark.parametrize("labels", ["YES NO", "yessir nope", "good bad"])
def test_a_trained_head_is_put_in_the_order_of_the_datas_classes(cli, refused, labels):
    auto = transformers.AutoModelForSequenceClassification
    model = saved("bert", auto, id2label=dict(enumerate(labels.split())), intermediate_size=48)
    command = (*TRAIN, *CLASSIFY, "batch_size=4", "schedule.validate_first=true")
    if labels == "good bad":
        assert "model.classes=null" in refused(*command)
        command += ("dataset.classes=[yes,no]", "model.classes=null")
    cli(*command)
    expected = class_loss(model, "base", (1, 0, 1, 0))
    assert column("run", "val/loss")[0] == pytest.approx(expected, rel=1e-5)


def test_adapters_that_are_saved_alone_carry_the_layers_that_the_base_lacks(cli):
    saved("bert", transformers.AutoModelForMaskedLM, intermediate_size=48)  # it has no pooler
    cli(*TRAIN, *CLASSIFY, "batch_size=4", "model.lora={r:4}")
    evenstep.load("run").save_pretrained("adapters")
    base = transformers.AutoModelForSequenceClassification.from_pretrained("base")
    loss = class_loss(peft.PeftModel.from_pretrained(base, "adapters"), "base")
    assert loss == pytest.approx(summary("run")["best"]["val/loss"], rel=1e-4)


def test_a_hub_model_is_pinned_to_the_commit_that_the_run_started_with(cli):
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE, f"models--nobody--tiny-{os.getpid()}")
    name = f"nobody/tiny-{os.getpid()}"

    def publish(commit, **changes):
        saved("llama", **changes)
        shutil.copytree("base", cache / "snapshots" / commit)
        (cache / "refs").mkdir(exist_ok=True)
        (cache / "refs/main").write_text(commit)

    try:
        publish("a" * 40)
        lora = ("model.lora={r:2}", "checkpoint.only_trained=true", "batch_size=1")
        cli(*TRAIN, *PACKED, *lora, f"model.name={name}", f"dataset.tokenizer={name}")
        publish("b" * 40, hidden_size=16)
        cli("resume", "run", "schedule.length=4batches")
        cli("fork", "run", "schedule.length=5batches")
        assert evenstep.load("run").config.hidden_size == 32
        for revision, size in {"": 16, "@" + "a" * 40: 32}.items():
            built = evenstep.build(*DATA, *PACKED, f"model.name={name}{revision}")
            assert built.model.config.hidden_size == size
    finally:
        shutil.rmtree(cache)
