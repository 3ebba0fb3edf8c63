"""`parallel=fsdp` trains what one rank trains, and its checkpoints open anywhere."""

import json
import os
import shutil
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

from evenstep.distributed.ranks import Ranks
from support.files import put
from support.runs import checkpoint, column, rows, summary, weights
from support.texts import word_tokenizer
from toys.own import Blobs, StopAt, Stoppable, node, own, whole
from toys.ranks import own_on_ranks
from toys.running import STANDALONE, Process

RUN = "hydra.run.dir=run"
FSDP = ("parallel=fsdp", "parallel.blocks=Block")
ADAMW = node("torch.optim.AdamW", lr=0.01, eps=1e-3)


class Block(nn.Module):
    def __init__(self, noisy):
        super().__init__()
        noise = [nn.BatchNorm1d(7), nn.Dropout(0.2)] if noisy else [nn.LayerNorm(7)]
        self.inner = nn.Sequential(nn.Linear(5, 7), *noise, nn.Tanh(), nn.Linear(7, 5))

    def forward(self, features):
        return features + self.inner(features)


class Deep(nn.Module):
    """No size divides by 2 or 3. One weight is tied, and one layer is used by few records."""

    def __init__(self, noisy=False, rare=False):
        super().__init__()
        self.stem, self.head = nn.Linear(4, 5), nn.Linear(5, 3)
        self.blocks = nn.ModuleList(Block(noisy) for _ in range(3))
        self.first, self.again = nn.Linear(5, 5), nn.Linear(5, 5)
        self.again.weight = self.first.weight
        self.rare = nn.Linear(5, 5) if rare else None
        self.stem.weight.data = self.stem.weight.data.T.contiguous().T  # as channels_last does

    def features(self, inputs):
        features = self.first(self.stem(inputs))
        for block in self.blocks:
            features = block(features)
        if self.rare is not None and (chosen := inputs.amax(1, keepdim=True) > 3).any():
            features = torch.where(chosen, self.rare(features), features)
        return self.again(features)

    def forward(self, inputs):
        return self.head(self.features(inputs))


class Scored(Stoppable):
    """It calls parts of the model, and weighs records by their label."""

    def loss(self, model, batch):
        logits = model.head(model.features(batch[0]))
        losses = functional.cross_entropy(logits, batch[1], reduction="none")
        return (losses * (1 + batch[1])).sum(), (1 + batch[1]).sum()

    def evaluate(self, model, batch):
        return {"loss": functional.cross_entropy(model(batch[0]), batch[1], reduction="sum")}

    def predict(self, model, batch):
        return {"logit": model(batch[0])}


class TwoPhases(Scored):
    def __init__(self):
        self.phases = {"head": self.loss, "optimizer": self.loss}


class Probe:
    """Rank 0 alone runs the model."""

    def after_step(self, context):
        with context.evaluating():
            if context.rank == 0:
                context.log({"probe": context.model(torch.ones(1, 4)).sum()})


class Skips(Deep):
    def features(self, inputs):
        features = self.stem(inputs)
        return self.blocks[int(inputs[0, 0] > 1)](features)


class Varies(Deep):
    """From the fifth pass on it leaves a block out: on all ranks, or else on rank 1 alone."""

    def __init__(self, on_all_ranks):
        super().__init__()
        self.passes, self.skips = 0, on_all_ranks or os.environ.get("RANK") == "1"

    def features(self, inputs):
        self.passes += torch.is_grad_enabled()
        features = self.again(self.first(self.stem(inputs)))
        for block in self.blocks[:: 2 if self.skips and self.passes > 4 else 1]:
            features = block(features)
        return features


class Votes:
    """Logs how often the ranks vote on the host in a step."""

    def before_step(self, context):
        self.count, self.original = 0, Ranks.all_reduce_max

        def counted(ranks, values):
            self.count += threading.current_thread() is threading.main_thread()
            return self.original(ranks, values)

        Ranks.all_reduce_max = counted

    def after_step(self, context):
        Ranks.all_reduce_max = self.original
        context.log({"votes": self.count})


def experiments():
    freeze = node("evenstep.callbacks.Freeze", modules=["blocks.1"], until="3batches")
    head = node("torch.optim.Adam", lr=0.01, eps=1e-3, params=["head"], every=2)
    made = {
        "plain": ({}, Scored, {}, "batch_size=7 clip_grad_norm=0.5 ema_decay=0.7"),
        "accumulated": ({}, Scored, {}, "batch_size=10 micro_batch_size=2 val_batch_size=2"),
        "idle": ({}, Scored, {}, "batch_size=31 schedule.last_batch=short"),
        "rare": ({"rare": True}, Scored, {}, "find_unused_parameters=true"),
        "hooks": ({}, Scored, {"callbacks": {"freeze": freeze, "probe": node(Probe)}}, ""),
        "phases": ({}, TwoPhases, {"optimizers": {"head": head}}, ""),
        "meta": ({}, Scored, {}, "parallel.meta_init=true parallel.activation_checkpointing=true"),
    }
    runs = {}
    for name, (model, task, top, more) in made.items():
        top = top | {"callbacks": top.get("callbacks", {}) | {"stop": node(StopAt, step=9)}}
        overrides = own(node(Deep, **model), task, optimizer=ADAMW, name=name, top=top)
        runs[name] = (*overrides, *FSDP, *more.split(), "schedule.length=20batches")
    return runs


def assert_close(run, reference, tolerance=1e-5):
    assert summary(run)["status"] == "finished", summary(run).get("error")
    for part in ("model", "ema", "step"):
        ours, theirs = checkpoint(run)[part], checkpoint(reference)[part]
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=tolerance, msg=lambda text: f"{run}: {text}"
        )
    assert rows(run) == [pytest.approx(row, abs=10 * tolerance) for row in rows(reference)], run


def each_as(runs, *kinds, more=()):
    return {f"{kind}_{name}": (*each, *more) for name, each in runs.items() for kind in kinds}


@pytest.mark.slow
def test_every_kind_of_run_is_one_ranks_on_2_and_3_and_resumed_under_either_scheme(cli):
    runs = experiments()
    moved = {name: runs[name] for name in ("plain", "phases")}  # these also change their scheme
    started = each_as(runs, "broken_two") | each_as(moved, "broken_one", "broken_ddp")
    started |= each_as(moved, "broken_fsdp", more=["parallel=ddp"])
    own_on_ranks(3, started)
    assert {summary(f"broken_two_{name}")["status"] for name in runs} == {"interrupted"}
    resumed = each_as(runs, "broken_two") | each_as(moved, "broken_fsdp")
    own_on_ranks(2, resumed | each_as(moved, "broken_ddp", more=["parallel=ddp"]))
    for name, overrides in runs.items():
        cli("train", *overrides, f"hydra.run.dir={name}")
        assert_close(f"broken_two_{name}", name)
        assert set(column(f"broken_two_{name}", "val/records")) == {11}
    for name in moved:
        cli("resume", f"broken_one_{name}")
        for kind in ("broken_one", "broken_fsdp", "broken_ddp"):
            assert_close(f"{kind}_{name}", name)


@pytest.mark.slow
def test_mixed_precision_noise_and_copies_across_nodes_resume_to_the_bit(cli):
    top = {"callbacks": {"stop": node(StopAt, step=3)}}
    base = (*own(node(Deep, noisy=True), Scored, optimizer=ADAMW, top=top), *FSDP, "batch_size=16")
    runs = {
        "bf16": (*base, "precision=bf16", "parallel.half_weights=true", "ema_decay=0.5"),
        "fp16": (*base, "precision=fp16", "clip_grad_norm=1"),
        "copies": (*base, "parallel.shard_ranks=2", "micro_batch_size=2"),
    }
    jobs = each_as(runs, "whole", "broken") | each_as(runs, "ddp", more=["parallel=ddp"])
    own_on_ranks(4, jobs | {f"{name}+": each for name, each in each_as(runs, "broken").items()})
    for name in runs:
        assert_close(f"broken_{name}", f"whole_{name}", tolerance=0)
        losses = [column(f"{kind}_{name}", "train/loss") for kind in ("whole", "ddp")]
        assert losses[0] == pytest.approx(losses[1], rel=1e-5 if name == "copies" else 0.05)
    assert len(list(Path("whole_copies/checkpoints/shards").glob("step-4-*/*.safetensors"))) == 2


@pytest.mark.slow
def test_the_other_commands_read_sharded_checkpoints_and_a_save_needs_all_its_shards(cli, refused):
    base = (*own(Deep, Scored, optimizer=ADAMW), *FSDP, "schedule.checkpoint_every=2batches")
    skips = (*own(Skips, Scored, name="skips"), *FSDP, "find_unused_parameters=true")
    runs = {"whole": base, "apart": (*base, "checkpoint.gather=false"), "skips": skips}
    own_on_ranks(2, runs | {"fork": (*base, "parent.run=apart", "parent.take=weights")})
    assert "only some ranks call blocks." in Path("skips.error").read_text()
    assert summary("fork")["status"] == "finished"
    assert set(weights("apart").values()) == {None}

    (model := Deep()).load_state_dict(weights("whole", "best"))
    inputs, labels = whole(Blobs(11))
    loss = functional.cross_entropy(model(inputs), labels).item()
    put("inputs.yaml", json.dumps(node(Blobs, size=11)))
    for run in ("whole", "apart"):
        assert json.loads(cli("eval", run, "--json").out)["val/loss"] == pytest.approx(loss)
        cli("predict", run, "inputs.yaml", f"--out={run}.csv")
        cli("export", run, f"--out={run}_export")
        cli("fork", run, "schedule.length=12batches", f"hydra.run.dir={run}_fork")
    for suffix in (".csv", "_export/model.safetensors"):
        assert Path(f"whole{suffix}").read_bytes() == Path(f"apart{suffix}").read_bytes()
    assert_close("apart_fork", "whole_fork", tolerance=0)

    shards = Path("whole/checkpoints/shards")
    assert {each.name[:6] for each in shards.iterdir()} <= {"step-4", "step-6", "step-8"}
    next(shards.glob("step-8-*/*.safetensors")).unlink()
    printed = cli("resume", "whole", "schedule.length=12batches").out
    assert "missing or damaged. Falling back to step-6.pt" in printed
    torch.testing.assert_close(weights("whole"), weights("whole_fork"), rtol=0, atol=1e-5)
    shutil.rmtree("apart/checkpoints/shards")
    assert "missing or damaged" in refused("eval", "apart")


@pytest.mark.slow
def test_votes_stop_once_the_order_is_steady_and_a_later_change_is_still_seen(cli):
    runs = {"votes": own(Deep, Scored, name="votes", top={"callbacks": {"votes": node(Votes)}})}
    for name in ("all", "one"):
        runs[name] = own(node(Varies, on_all_ranks=name == "all"), Scored, name=name)
    runs = {name: (*each, *FSDP, "find_unused_parameters=true") for name, each in runs.items()}
    own_on_ranks(2, runs)
    first, second, *later = column("votes", "votes")
    assert first == second and set(later) == {first - 3}  # one fewer for each block
    assert "only some ranks call blocks.1" in Path("one.error").read_text()
    cli("train", *runs["all"], "hydra.run.dir=alone")
    assert_close("all", "alone")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in kB there")
def test_writing_a_shard_takes_at_most_half_its_size_more_than_the_copy():
    command = (*STANDALONE, "--nproc-per-node=2", "-m", "toys.shard_memory")
    Process(*command, MALLOC_MMAP_THRESHOLD_="1048576").finish()
    for rank in "01":
        assert 1 <= float(Path(f"peak.{rank}").read_text()) <= 1.5


@pytest.mark.slow
def test_lora_on_a_transformer_is_one_ranks(cli):
    pytest.importorskip("peft"), pytest.importorskip("datasets")
    from evenstep_lab.huggingface import transformers_model

    words = [f"w{number}" for number in range(20)]
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 22}
    config = sizes | {"num_attention_heads": 2, "tie_word_embeddings": True}
    transformers_model("llama", pretrained=False, config=config).save_pretrained("tiny")
    texts = (" ".join(words[(n * k) % 20] for k in range(2 + n % 6)) for n in range(120))
    put("texts.jsonl", "\n".join(json.dumps({"text": text}) for text in texts))
    lora = ["experiment=lora", f"model.name={word_tokenizer('tiny', words)}", "dataset.context=16"]
    lora += [
        "dataset=tokens",
        "dataset.root=texts.jsonl",
        "launch=cpu",
        "loader.workers=0",
        "batch_size=5",
    ]
    lora += ["schedule.length=20batches", "+optimizer.eps=1e-3", "parallel=fsdp"]
    lora += ["parallel.blocks=LlamaDecoderLayer", "parallel.activation_checkpointing=true"]
    lora += ["model.lora.target_modules=[q_proj]", "model.lora.fan_in_fan_out=false"]
    own_on_ranks(2, {"two": lora})
    cli("train", *lora, "hydra.run.dir=one")
    assert_close("two", "one")


def test_recomputing_blocks_changes_no_bit_and_calls_them_again(cli):
    base = (*own(node(Deep, noisy=True), Scored), "parallel.blocks=Block")
    calls = []
    hook = nn.modules.module.register_module_forward_hook(lambda m, *_: calls.append(type(m)))
    try:
        cli("train", *base, "hydra.run.dir=plain")
        plain = calls.count(nn.Tanh)
        printed = cli("train", *base, "parallel.activation_checkpointing=true", RUN).out
    finally:
        hook.remove()
    assert "3 Block, recomputed" in printed
    assert calls.count(nn.Tanh) == 2 * plain + 3 * 8
    assert_close("run", "plain", tolerance=0)


def test_the_plan_names_the_blocks_that_it_finds_by_size(cli):
    base = ("plan", *own(Deep, Scored), "parallel=fsdp", "launch.nproc=4")
    printed = cli(*base, "parallel.min_block_size=50", "parallel.shard_ranks=2").out
    assert "FSDP over 2 ranks, in 2 copies; blocks: 3 Block" in printed
    assert "100% of the weights are in no block" in cli(*base).out


class Table(Deep):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.arange(3.0))


@pytest.mark.parametrize(
    ("model", "overrides", "message"),
    [
        (Deep, "exact=true compile=true", "cannot be combined with compile=true"),
        (Deep, "parallel.blocks=Blok", "no class in the model"),
        (Deep, "launch.nproc=3 parallel.shard_ranks=2", "does not divide"),
        (Deep, "optimizer._target_=torch.optim.Adafactor ~optimizer.momentum", "another shape"),
        (Table, "parallel.meta_init=true", "leaves table without values"),
    ],
)
def test_the_plan_refuses_what_cannot_be_sharded(refused, model, overrides, message):
    assert message in refused("plan", *own(model), *FSDP, "launch.nproc=2", *overrides.split())
