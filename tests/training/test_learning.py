"""A run against the same steps in plain PyTorch."""

import copy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from support.runs import (
    ROOT,
    checkpoint,
    column,
    rows,
    steps_with,
    summary,
    weights,
)
from toys.data import Sentences, padded, point
from toys.learning import Net
from toys.running import TOY, Process

PLAIN = (*TOY, "sampler=sequential", "dataset.train.noisy=false", "lr=constant")


@pytest.fixture
def initial(cli):
    def of(*overrides):
        cli("train", *PLAIN, *overrides, "optimizer.lr=0", "hydra.run.dir=initial")
        return weights("initial")

    return of


def test_accumulation_clipping_groups_and_ema_match_a_plain_loop(cli, initial):
    options = [
        "micro_batch_size=3",
        "clip_grad_norm=0.5",
        "ema_decay=0.8",
        "optimizer.weight_decay=0.1",
    ]
    options += ["param_groups.decay_norms_and_biases=false", "+param_groups.lr_scale.body=0.5"]
    cli(
        "train",
        *PLAIN,
        *options,
        "lr.warmup=4batches",
        "schedule.log_every=4batches",
        "hydra.run.dir=run",
    )

    (model := Net()).load_state_dict(initial())
    ema, losses = copy.deepcopy(model.state_dict()), []
    groups = [
        {
            "params": [p],
            "peak": 0.025 if "body" in name else 0.05,
            "weight_decay": 0.1 * ("weight" in name),
        }
        for name, p in model.named_parameters()
    ]
    optimizer = torch.optim.SGD(groups, momentum=0.9, nesterov=True)
    for step in range(12):
        inputs, labels = torch.utils.data.default_collate(
            [point((8 * step + n) % 36) for n in range(8)]
        )
        optimizer.zero_grad()
        (loss := functional.cross_entropy(model(inputs), labels)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * min(1, (step + 1) / 4)
        optimizer.step()
        ema = {name: 0.8 * ema[name] + 0.2 * value for name, value in model.state_dict().items()}
        losses.append(loss.item())
    torch.testing.assert_close(weights("run"), model.state_dict())
    torch.testing.assert_close(checkpoint("run")["ema"], ema)
    assert column("run", "train/loss") == pytest.approx(
        [sum(losses[n : n + 4]) / 4 for n in (0, 4, 8)]
    )
    assert "val/ema/accuracy" in rows("run")[-1]


def test_a_loss_weighed_in_tokens_is_the_mean_over_the_steps_tokens(cli, initial):
    own = (
        *TOY,
        "dataset=sentences",
        "model=bigram",
        "task=per_token",
        "sampler=sequential",
        "lr=constant",
    )
    own += (
        "schedule.length=1batch",
        "micro_batch_size=3",
        "optimizer.momentum=0",
        "optimizer.nesterov=false",
    )
    cli("train", *own, "optimizer.lr=0", "hydra.run.dir=initial")
    cli("train", *own, "optimizer.lr=1", "optimizer.weight_decay=0", "hydra.run.dir=run")
    table = weights("initial")["weight"].requires_grad_()
    tokens = padded([Sentences()[n] for n in range(8)])["tokens"]
    functional.cross_entropy(table[tokens[:, :-1]].mT, tokens[:, 1:], ignore_index=0).backward()
    torch.testing.assert_close(weights("run")["weight"], table - table.grad)


def test_validating_more_often_and_more_workers_change_no_bit(cli):
    noisy = (*TOY, "model.noisy=true", "+dataset.val.noisy=true")
    cli("train", *noisy, "schedule.validate_every=never", "loader.workers=0", "hydra.run.dir=rare")
    often = ("schedule.validate_every=1batch", "schedule.validate_first=true", "loader.workers=2")
    cli("train", *noisy, *often, "hydra.run.dir=often")
    assert steps_with("rare", "val/loss") == [12] and steps_with("often", "val/loss") == list(
        range(13)
    )
    torch.testing.assert_close(weights("often"), weights("rare"), rtol=0, atol=0)


def test_a_dataset_without_validation_data_trains(cli):
    assert "no validation data" in cli("train", *TOY, "dataset.val=null", "hydra.run.dir=run").out
    assert summary("run")["status"] == "finished" and summary("run")["best"] is None


class Spy(Net):
    """Its buffer records what torch said during the forward pass."""

    def __init__(self, noisy=False):
        super().__init__(noisy=noisy)
        self.register_buffer("modes", torch.zeros(3))

    def forward(self, inputs):
        outputs = super().forward(inputs)
        if self.training:
            self.modes[0] = float(torch.compiler.is_compiling())
            self.modes[1] = float(torch.are_deterministic_algorithms_enabled())
            self.modes[2] = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}[outputs.dtype]
        return outputs


@pytest.mark.parametrize(
    ("option", "modes"),
    [
        pytest.param("compile=true", [1, 0, 0], marks=pytest.mark.slow),
        ("deterministic=true", [0, 1, 0]),
        ("precision=bf16", [0, 0, 1]),
        ("precision=fp16", [0, 0, 2]),
    ],
)
def test_an_option_reaches_the_forward_pass_and_trains_to_nearly_the_same_weights(
    cli, option, modes
):
    if option == "compile=true" and not shutil.which("g++"):
        pytest.skip("torch.compile needs a compiler")
    spy = (*PLAIN, "model._target_=training.test_learning.Spy")
    cli("train", *spy, option, "hydra.run.dir=run")
    cli("train", *spy, "hydra.run.dir=plain")
    ours, plain = weights("run"), weights("plain")
    assert (ours.pop("modes").tolist(), plain.pop("modes").tolist()) == (modes, [0, 0, 0])
    torch.testing.assert_close(ours, plain, rtol=0, atol=0.05)


@pytest.mark.slow
def test_the_gpu_check_passes_on_whatever_device_there_is():
    """A check of each kind. The tests in `distributed/` do what those on several ranks do."""
    names = ["default run", "one rank", "BatchNorm over", "dropout", "chunks", "resume", "TF32"]
    names += ["clipping", "loader", "no waiting", "resnet18"]
    Process(sys.executable, ROOT / "scripts/gpu_check.py", *names).finish(seconds=600)
    report = Path("gpu-check.md").read_text()
    assert report.count("| passed |") >= 12 and "x the loop by hand" in report
