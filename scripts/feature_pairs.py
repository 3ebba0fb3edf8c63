"""A short list of runs in which every two features meet, each with a one-rank run to match.

The tests run it on two CPU ranks, and `gpu_check.py` on every GPU.
"""

import itertools
import json
import os
import random
import signal
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from evenstep.training import Context

Row = dict[str, Any]

FEATURES: dict[str, tuple[Any, ...]] = {
    "parallel": ("ddp", "fsdp", "exact"),
    "precision": ("fp32", "bf16", "fp16"),
    "optimizer": ("SGD", "AdamW", "RMSprop"),
    **dict.fromkeys(("accumulation", "ema", "phases", "recompute"), (False, True)),
    **dict.fromkeys(("lazy", "test_at_end", "resume"), (False, True)),
}
_OPTIONS = {"SGD": {"momentum": 0.9}, "AdamW": {"eps": 1e-2}, "RMSprop": {"eps": 1e-1}}
_RECORDS_FOR_A_RANK, _STEPS = 8, 8


def pairs_in(row: Row) -> set[tuple[Any, ...]]:
    return set(itertools.combinations(row.items(), 2))


def rows() -> list[Row]:
    """Synced BatchNorm has rows of its own, since its refusal under `exact` would hide pairs."""
    draws = random.Random(0)
    every = [dict(zip(FEATURES, v, strict=True)) for v in itertools.product(*FEATURES.values())]
    missing, chosen = set().union(*map(pairs_in, every)), []
    while missing:
        chosen.append(max(draws.sample(every, 300), key=lambda row: len(pairs_in(row) & missing)))
        missing -= pairs_in(chosen[-1])
    synced = [
        {name: values[n % len(values)] for name, values in FEATURES.items()} | {"parallel": kind}
        for n, kind in enumerate(("ddp", "fsdp", "ddp", "ddp", "fsdp", "exact"))
    ]
    plain = [row | {"sync_batchnorm": False} for row in chosen]
    return plain + [row | {"sync_batchnorm": True} for row in synced]


def is_refused(row: Row) -> bool:
    return row["sync_batchnorm"] and row["parallel"] == "exact"


def overrides(row: Row, name: str, ranks: int, is_reference: bool = False) -> list[str]:
    """Writes a config under `pairs/`. The reference is for one rank, and is never interrupted."""
    size = _RECORDS_FOR_A_RANK * ranks
    micro = _RECORDS_FOR_A_RANK // 2 if row["accumulation"] else _RECORDS_FOR_A_RANK
    train = _node("Points", size=size * _STEPS)
    if is_reference and row["sync_batchnorm"]:  # one pass takes what the ranks normalize together
        train |= {"ranks": ranks, "micro": micro}
        micro *= ranks
    optimizer = {"_target_": f"torch.optim.{row['optimizer']}", "lr": 0.01}
    optimizer |= _OPTIONS[row["optimizer"]]
    groups = ("dataset", "model", "task", "optimizer")
    config = {
        "defaults": [{f"override /{group}": None} for group in groups],
        "dataset": {
            "train": train,
            "val": _node("Points", size=11),
            "test": _node("Points", size=9),
        },
        "model": _node("Net", lazy=row["lazy"], batchnorm=row["sync_batchnorm"]),
        "task": _node("TwoPhases" if row["phases"] else "OnePhase"),
        "optimizer": optimizer,
        "optimizers": {"head": optimizer | {"params": ["head"]}} if row["phases"] else {},
        "callbacks": {"stop": _node("Stop")} if row["resume"] and not is_reference else {},
        "parallel": {"blocks": "Block", "activation_checkpointing": row["recompute"]},
        "batch_size": size,
        "val_batch_size": 4,
        "micro_batch_size": micro if is_reference or row["accumulation"] else None,
        "ema_decay": 0.7 if row["ema"] else None,
        **{key: row[key] for key in ("precision", "test_at_end", "sync_batchnorm")},
    }
    if row["parallel"] == "exact":
        config |= {"exact": True, "micro_batch_size": micro}
    path = Path(f"pairs/experiment/{name}.yaml")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("# @package _global_\n" + json.dumps(config))
    fixed = ["sampler=sequential", "lr=constant", "loader.workers=0", "tf32=false"]
    fixed += [f"schedule.length={_STEPS}batches", "schedule.validate_every=2batches"]
    kind = "fsdp" if row["parallel"] == "fsdp" else "ddp"
    return ["--config-dir=pairs", f"experiment={name}", f"parallel={kind}", *fixed]


def compare(row: Row, run: Path, reference: Path) -> None:
    """Raises unless the weights and the scores agree: under `exact`, to the bit."""
    tolerance = 0 if row["parallel"] == "exact" else 2e-5 if row["precision"] == "fp32" else 3e-3
    ours, theirs = (_results(each) for each in (run, reference))
    assert ("test/loss" in ours["scores"]) == row["test_at_end"], row
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance, msg=lambda m: f"{row}: {m}")


def _results(run: Path) -> dict[str, Any]:
    state = torch.load(run / "checkpoints/last.pt", weights_only=True)
    last = json.loads((run / "summary.json").read_text())["last"]
    scores = {name: value for name, value in last.items() if name.endswith(("loss", "records"))}
    return {"scores": scores, **{key: state[key] for key in ("model", "ema", "step")}}


def _node(name: str, **arguments: Any) -> dict[str, Any]:
    return {"_target_": f"feature_pairs.{name}", **arguments}


class Points(torch.utils.data.TensorDataset):
    """With `ranks`, each batch lists the ranks' first micro-batches first."""

    def __init__(self, size: int, ranks: int = 1, micro: int = _RECORDS_FOR_A_RANK) -> None:
        inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
        if ranks > 1:
            by_rank = inputs.view(-1, ranks, _RECORDS_FOR_A_RANK // micro, micro, 4)
            inputs = by_rank.transpose(1, 2).reshape(size, 4)
        super().__init__(inputs, inputs[:, :3].argmax(1))


class Block(nn.Module):
    def __init__(self, batchnorm: bool) -> None:
        super().__init__()
        norm = nn.BatchNorm1d(7) if batchnorm else nn.LayerNorm(7)
        self.inner = nn.Sequential(nn.Linear(5, 7, bias=False), norm, nn.Tanh(), nn.Linear(7, 5))
        self.register_buffer("mixing", torch.rand(5, 5).T / 5)  # strided, which NCCL refuses

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return features + self.inner(features) @ self.mixing


class Net(nn.Module):
    def __init__(self, lazy: bool, batchnorm: bool) -> None:
        super().__init__()
        self.stem = nn.LazyLinear(5) if lazy else nn.Linear(4, 5)
        self.blocks = nn.ModuleList(Block(batchnorm) for _ in range(2))
        self.head = nn.Linear(5, 3)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        features = self.stem(inputs)
        for block in self.blocks:
            features = block(features=features)
        return self.head(features)


class OnePhase:
    def loss(self, model: nn.Module, batch: Any) -> tuple[torch.Tensor, int]:
        return cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1])

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
        return {"loss": self.loss(model, batch)[0]}


class TwoPhases(OnePhase):
    def __init__(self) -> None:
        self.phases = {"head": self.loss, "optimizer": self.loss}


class Stop:
    def after_step(self, context: Context) -> None:
        if context.step == 3:
            os.kill(os.getpid(), signal.SIGTERM)
