"""`exact=true` gives the same bits on any number of ranks, and `replay` checks a run by them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

from evenstep.distributed import exchange
from evenstep.rng import seed_globals
from evenstep.training import Sum
from support.runs import (
    assert_same_run,
    checkpoint,
    column,
    contents,
    read_json,
    rows,
    summary,
    weights,
)
from toys.own import Blobs, StopAt, Stoppable, batches, node, own
from toys.ranks import own_on_ranks

RUN = "hydra.run.dir=run"
EXACT = ("exact=true", "micro_batch_size=2", "schedule.log_every=2batches")


class Awkward(nn.Module):
    """BatchNorm, dropout, a buffer that is replaced, a rare branch and one that never runs."""

    def __init__(self):
        super().__init__()
        exchange._BUCKET_BYTES = 64  # many buckets, as a large model has
        self.body = nn.Sequential(nn.Linear(4, 9), nn.BatchNorm1d(9), nn.Dropout(0.2), nn.Tanh())
        self.rare, self.head, self.never = nn.Linear(9, 9), nn.Linear(9, 3), nn.Linear(2, 2)
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, inputs):
        features = self.body(inputs - self.centre)
        if self.training:
            self.centre = 0.9 * self.centre + 0.1 * inputs.mean(0)
        return self.head(self.rare(features) if inputs.max() > 2.8 else features)


@pytest.fixture(autouse=True)
def _with_the_buckets_put_back(monkeypatch):
    monkeypatch.setattr(exchange, "_BUCKET_BYTES", exchange._BUCKET_BYTES)


class Weighted(Stoppable):
    """Records count by their label, as sentences count by their tokens."""

    def __init__(self):
        import torchmetrics

        self.mean, self.auroc = (
            torchmetrics.MeanMetric(),
            torchmetrics.AUROC("multiclass", num_classes=3),
        )

    def loss(self, model, batch):
        losses = functional.cross_entropy(model(batch[0]), batch[1], reduction="none")
        return (losses * (1 + batch[1])).sum(), (1 + batch[1]).sum(), {"plain": losses.sum()}

    def evaluate(self, model, batch):
        logits = model(batch[0]).float()
        self.mean.update(logits)
        self.auroc.update(logits.softmax(1), batch[1])
        return {"loss": self.loss(model, batch)[0], "logits": Sum(logits.exp().sum(0))}

    def metrics(self, outputs):
        return {
            "mean": self.mean.compute(),
            "auroc": self.auroc.compute(),
            "sum": outputs["logits"][0],
        }


class TwoPhases(Stoppable):
    def __init__(self):
        self.phases = {"head": self.loss, "optimizer": self.loss}


class Noisy(torch.optim.SGD):
    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter.data += 0.01 * torch.randn_like(parameter)


def experiments():
    stop = {"stop": node(StopAt, step=5)}
    freeze = node("evenstep.callbacks.Freeze", modules=["body"], until="3batches")
    head = node("torch.optim.Adam", lr=0.01, params=["head"], every=2)
    adamw = node("torch.optim.AdamW", lr=0.01)
    made = {
        "weighted": (Weighted, adamw, {}, "batch_size=14 clip_grad_norm=0.5 ema_decay=0.7"),
        "short": (Stoppable, node(Noisy, lr=0.1), {}, "batch_size=10 schedule.last_batch=short"),
        "bf16": (Stoppable, None, {"callbacks": stop | {"freeze": freeze}}, "precision=bf16"),
        "fp16": (Stoppable, None, {}, "precision=fp16 clip_grad_norm=1 batch_size=4"),
        "phases": (TwoPhases, None, {"optimizers": {"head": head}}, "batch_size=12"),
    }
    return {
        name: (
            *own(Awkward, task, optimizer=optimizer, name=name, top={"callbacks": stop} | top),
            *EXACT,
            *more.split(),
            "schedule.length=8batches",
        )
        for name, (task, optimizer, top, more) in made.items()
    }


@pytest.mark.slow
def test_every_kind_of_run_has_the_same_bits_on_1_2_and_3_ranks_and_resumed_on_others(cli):
    pytest.importorskip("torchmetrics")
    runs = experiments()
    own_on_ranks(
        3, {f"{k}_{name}": each for name, each in runs.items() for k in ("three", "broken")}
    )
    assert {summary(f"broken_{name}")["status"] for name in runs} == {"interrupted"}
    own_on_ranks(2, {f"{k}_{name}": each for name, each in runs.items() for k in ("two", "broken")})
    for name, overrides in runs.items():
        cli("train", *overrides, f"hydra.run.dir={name}")
        for kind in ("two", "three", "broken"):
            assert_same_run(f"{kind}_{name}", name)
            assert summary(f"{kind}_{name}")["weights_hash"] == summary(name)["weights_hash"]
        assert "to the bit" in cli("replay", f"broken_{name}", "--step=7").out
    assert len({summary(name)["weights_hash"] for name in runs}) == len(runs)


def test_a_step_is_what_one_rank_for_each_micro_batch_would_compute(cli):
    optimizer = node("torch.optim.AdamW", lr=0.01, eps=1e-3)
    cli("train", *own(Awkward, optimizer=optimizer), *EXACT, RUN)
    seed_globals(0, "model", 0)
    optimizer = torch.optim.AdamW((model := Awkward()).parameters(), 0.01, eps=1e-3)
    for step, (inputs, labels) in enumerate(batches(Blobs())):
        model.zero_grad()
        before, after = {k: v.clone() for k, v in model.named_buffers()}, []
        for first in range(0, 8, 2):
            model.load_state_dict(before, strict=False)
            seed_globals(0, "forward", 8 * step + first)
            logits = model(inputs[first : first + 2])
            (functional.cross_entropy(logits, labels[first : first + 2]) / 4).backward()
            after.append({k: v.clone() for k, v in model.named_buffers()})
        model.load_state_dict(after[0], strict=False)
        optimizer.step()
    torch.testing.assert_close(weights("run"), model.state_dict(), atol=1e-4, rtol=0)
    steps = [int(each["step"]) for each in checkpoint("run")["optimizer"]["state"].values()]
    assert len(steps) == 8 and 0 < min(steps) < 8  # `never` has no state, and `rare` less


def table(**options):
    return nn.Embedding(3, 3, **options)


@pytest.mark.parametrize(
    ("model", "more", "said"),
    [
        (node(table), "compile=true compile_mode=max-autotune", "max-autotune"),
        (node(table), "parallel=fsdp train_step=sam", "train_step"),
        (node(table), "sync_batchnorm=true", "sync_batchnorm=true"),
        (node(table, sparse=True), "seed=0", "sparse=True"),
        (node(table, max_norm=1), "seed=0", "max_norm"),
    ],
)
def test_what_cannot_be_exact_is_refused(refused, model, more, said):
    assert said in refused("plan", *own(model), *EXACT, *more.split())


def test_the_cut_of_an_exact_run_cannot_change_at_a_resume(interrupted, refused):
    interrupted(5, "train", *own(), *EXACT, RUN)
    assert "micro_batch_size: 2 there, 4 now" in refused("resume", "run", "micro_batch_size=4")


def test_replay_checks_the_log_and_leaves_the_run_alone(cli):
    cli("train", *own(Awkward), *EXACT, RUN)
    before = contents("run")
    assert "steps 5 to 7 from" in cli("replay", "run", "--step=7", "--save=step.pt").out
    assert "steps 1 to 2 from the start" in cli("replay", "run", "--step=2").out
    assert contents("run") == before
    saved = torch.load("step.pt", weights_only=True)
    assert saved["records"] == [[16, 17], [18, 19], [20, 21], [22, 23]]
    assert saved["batches"][1][0].equal(Blobs().x[18:20])
    assert saved["model"]["body.1.num_batches_tracked"] == 6

    edited = rows("run", perf=True)
    edited[-1]["train/loss"] += 1e-12
    Path("run/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in edited))
    assert "At step 8, train/loss is" in cli("replay", "run", status=1).out
    Path("run/losses.bin").unlink()  # as in an older run, which goes on to the next row
    assert "At step 8, train/loss is" in cli("replay", "run", "--step=7", status=1).out
    Path("run/metrics.jsonl").write_text("")
    assert "nothing was checked" in cli("replay", "run", "--step=7", status=1).out


class Poisoned(Stoppable):
    def loss(self, model, batch):
        loss, weight = super().loss(model, batch)
        return loss / (batch[0] != Blobs().x[20]).all(), weight


def test_replay_finds_the_step_whose_loss_was_not_finite(cli, refused):
    assert "inf at step 3" in refused("train", *own(task=Poisoned), *EXACT, RUN)
    assert "failed there too" in cli("replay", "run", "--step=3").out


def normed():
    return nn.Sequential(nn.Linear(4, 9), nn.BatchNorm1d(9), nn.Dropout(0.2), nn.Linear(9, 3))


@pytest.mark.slow
def test_replay_cuts_the_batches_as_the_ranks_did_without_exact(cli):
    overrides = (*own(normed), "schedule.log_every=1batch", "sync_batchnorm=false")
    own_on_ranks(2, {"run": overrides})
    shutil.rmtree("run/checkpoints")
    alone = cli("replay", "run", "--step=8", "--tolerance=1e-5", "launch.nproc=1").out
    assert "All 8 loss(es)" in alone
    cli("train", *overrides, "hydra.run.dir=one")
    assert column("one", "train/loss")[0] != pytest.approx(column("run", "train/loss")[0], 0.005)


class Decoder(nn.Module):
    """A small transformer of odd sizes. Its first features reach every block, twice a pass."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(1, 14), nn.Linear(14, 3)
        self.blocks = nn.ModuleList(
            nn.TransformerDecoderLayer(14, 2, 37, batch_first=True) for _ in range(2)
        )
        self.norm, self.scale = nn.BatchNorm1d(14), nn.Parameter(torch.tensor(1.0))

    def forward(self, inputs):
        features = memory = self.embed(inputs[..., None])
        for block in (*self.blocks, self.blocks[0]):
            features = block(features, memory)
        return self.scale * self.head(self.norm(features.mean(1)))


def sharded():
    stop, adamw = {"callbacks": {"stop": node(StopAt, step=3)}}, node("torch.optim.AdamW", lr=0.01)
    made = {
        "adamw": (Stoppable, adamw, "batch_size=20 ema_decay=0.7"),  # exact=true alone
        "sgd": (Weighted, None, "batch_size=14 micro_batch_size=2 precision=bf16"),
        "pairs": (
            Pairs,
            adamw,
            "batch_size=12 micro_batch_size=2 parallel.activation_checkpointing=true",
        ),
    }
    fixed = "exact=true parallel=fsdp parallel.blocks=TransformerDecoderLayer clip_grad_norm=0.1"
    return {
        name: (
            *own(Decoder, task, optimizer=optimizer, name=name, top=stop),
            *f"{fixed} {more} schedule.length=5batches schedule.log_every=2batches".split(),
        )
        for name, (task, optimizer, more) in made.items()
    }


class Pairs:
    def encode(self, model, batch):
        return {"left": model(batch[0]), "right": model(batch[0].flip(1))}

    def batch_loss(self, model, encoded):
        logits = model.scale * encoded["left"] @ encoded["right"].T
        return functional.cross_entropy(logits, torch.arange(len(logits)), reduction="sum"), len(
            logits
        )


@pytest.mark.slow
def test_fsdp_has_the_same_bits_on_1_to_4_ranks_on_two_machines_and_resumed_on_others(cli):
    pytest.importorskip("torchmetrics")
    runs = sharded()
    for ranks, kind in {4: "nodes", 3: "broken", 2: "broken"}.items():  # begun on 3, ended on 2
        jobs = {f"{kind}_{name}": each for name, each in runs.items()}
        if ranks == 4:
            jobs["ddp_nodes"] = (*runs["adamw"], "parallel=ddp")
        own_on_ranks(ranks, jobs)
        assert not [path.read_text() for path in Path().glob("*.error")]
    for name, overrides in runs.items():
        cli("train", *overrides, f"hydra.run.dir={name}")
        for kind in ("nodes", "broken"):
            assert summary(f"{kind}_{name}")["weights_hash"] == summary(name)["weights_hash"], (
                kind,
                name,
            )
            assert rows(f"{kind}_{name}") == rows(name)
        assert len(read_json(f"broken_{name}/run.json")["sittings"]) == 2
        if name == "adamw":
            replay = ("replay", f"broken_{name}", "--step=5")
            assert "to the bit" in cli(*replay, "launch.nproc=1").out
            cli(*replay, "--tolerance=0", "launch.nproc=2")
    cli("train", *runs["adamw"], "parallel=ddp", "hydra.run.dir=ddp")
    assert_same_run("ddp_nodes", "ddp")


@pytest.mark.slow
def test_a_compiled_model_has_the_same_bits_on_1_and_2_ranks(cli):
    # Micro-batches of 4, 4 and 2, so that one rank meets a shape first that the other meets second.
    overrides = (*own(normed), "exact=true", "compile=true", "batch_size=10", "micro_batch_size=4")
    overrides += ("schedule.length=4batches", "val_batch_size=16")
    cli("train", *overrides, "hydra.run.dir=one")
    own_on_ranks(2, {"two": overrides})
    assert_same_run("two", "one")
