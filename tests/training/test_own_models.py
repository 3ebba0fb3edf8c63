"""The engine saves, restores and switches the whole of a user's model, task and optimizer."""

import collections
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from evenstep.rng import seed_globals
from support.files import put
from support.runs import assert_same_run, checkpoint, column, read_json, summary, weights
from toys.own import Blobs, Stoppable, batches, mlp, node, own, whole
from toys.running import EVENSTEP, Process

from evenstep_lab.tasks import Classification, MetricLearning

RUN = "hydra.run.dir=run"


def fresh(make, purpose="model"):
    seed_globals(0, purpose, 0)
    return make()


def sgd_loop(model, parameters=None, steps=8, data=Blobs, clip=None):
    optimizer = torch.optim.SGD(parameters or model.parameters(), lr=0.1, momentum=0.9)
    for inputs, labels in batches(data(32), steps):
        optimizer.zero_grad()
        functional.cross_entropy(model(inputs), labels).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return model.state_dict()


def on_two_ranks(*overrides):
    return Process(*EVENSTEP, "train", *overrides, "launch.nproc=2", "hydra.run.dir=two").finish()


# Optimizers


class Counting(torch.optim.SGD):
    """Keeps its step count in its groups, as Prodigy and timm's Lamb do."""

    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
        super().step()


def test_state_in_param_groups_is_resumed_and_a_forks_own_value_still_wins(cli, interrupted):
    optimizer = node(Counting, lr=0.1, momentum=0.9, weight_decay=0.1)
    interrupted(3, "train", *own(optimizer=optimizer), RUN)
    cli("fork", "run", "optimizer.momentum=0.5", "hydra.run.dir=fork")
    cli("resume", "run")
    (group,), (forked,) = (checkpoint(run)["optimizer"]["param_groups"] for run in ("run", "fork"))
    assert (group["count"], group["momentum"]) == (8, 0.9)
    assert (forked["count"], forked["momentum"], forked["weight_decay"]) == (8, 0.5, 0.1)


# Modes


class Adapter(nn.Linear):
    """Folds its update into the frozen weight in eval(), and takes it out in train()."""

    def __init__(self):
        super().__init__(4, 3)
        self.requires_grad_(False)
        self.update, self.folded = nn.Parameter(torch.zeros(3, 4)), False

    def train(self, mode=True):
        if self.folded == mode:
            self.weight.data += self.update.detach() * (-1 if mode else 1)
            self.folded = not mode
        return super().train(mode)

    def forward(self, inputs):
        return functional.linear(inputs, self.weight + (0 if self.folded else self.update))


def test_an_adapter_keeps_learning_after_a_validation_which_changes_no_bit(cli):
    cli("train", *own(Adapter), "schedule.validate_every=1batch", "ema_decay=0.5", RUN)
    model = fresh(Adapter)
    torch.testing.assert_close(weights("run"), sgd_loop(model), rtol=0, atol=0)
    model.load_state_dict(checkpoint("run")["ema"])
    inputs, labels = whole(Blobs(11))
    expected = functional.cross_entropy(model(inputs), labels).item()
    assert column("run", "val/ema/loss")[-1] == pytest.approx(expected)


def normed(frozen=False, arrives_in_eval=False):
    body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)).requires_grad_(not frozen)
    parts = collections.OrderedDict(body=body.train(not arrives_in_eval), head=nn.Linear(8, 3))
    return nn.Sequential(parts)


@pytest.mark.parametrize(
    ("arguments", "override", "tracked", "said"),
    [
        ({"frozen": True, "arrives_in_eval": True}, "seed=0", 0, "eval mode  body\n"),
        ({}, "keep_in_eval=[body.1]", 0, "eval mode  body.1\n"),
        ({"arrives_in_eval": True}, "seed=0", 8, "arrived in eval mode, but"),
        ({}, "+param_groups.lr_scale.body=0", 8, "'keep_in_eval=[body.1]'"),
    ],
)
def test_batch_norm_keeps_its_statistics_when_it_is_meant_to(
    cli, arguments, override, tracked, said
):
    assert said in cli("train", *own(node(normed, **arguments)), override, RUN).out
    assert weights("run")["body.1.num_batches_tracked"] == tracked


def test_a_misspelt_part_to_keep_in_eval_mode_is_refused(refused):
    assert "Did you mean body" in refused("plan", *own(normed), "keep_in_eval=[bodi]")


# A task that is a module


class Headed(Stoppable, nn.Module):
    def __init__(self):
        nn.Module.__init__(self)
        self.fixed = nn.Parameter(torch.ones(3), requires_grad=False)
        self.head = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3))

    def logits(self, model, inputs):
        return self.head(model(inputs) * self.fixed)


def test_a_task_module_is_validated_in_eval_mode_and_has_parameter_groups(cli):
    options = (
        "+param_groups.lr_scale.task.head.1=0.5",
        "param_groups.decay_norms_and_biases=false",
    )
    cli("train", *own(task=Headed), *options, "+optimizer.weight_decay=0.1", RUN)
    model, head = fresh(mlp), fresh(Headed, "task").head
    both = nn.Sequential(model, head)
    groups = [
        {
            "params": [p],
            "lr": 0.05 if name.startswith("1.1") else 0.1,
            "weight_decay": 0.1 * (p.ndim > 1),
        }
        for name, p in both.named_parameters()
    ]
    sgd_loop(both, groups)
    saved = {
        k.removeprefix("head."): v for k, v in checkpoint("run")["task"].items() if k != "fixed"
    }
    torch.testing.assert_close(saved, dict(head.state_dict()))
    inputs, labels = whole(Blobs(11))
    expected = functional.cross_entropy(both.eval()(inputs), labels).item()
    assert column("run", "val/loss")[-1] == pytest.approx(expected)


@pytest.mark.parametrize("how", ["--weights-only", "optimizer=adamw"])
def test_a_fork_keeps_the_tasks_weights(cli, how):
    cli("train", *own(task=Headed), RUN)
    cli("fork", "run", how, "optimizer.lr=0", "schedule.length=3epochs", "hydra.run.dir=fork")
    assert checkpoint("fork")["task"]["head.1.weight"].equal(
        checkpoint("run")["task"]["head.1.weight"]
    )


def test_in_a_format_1_checkpoint_each_parameter_keeps_its_own_optimizer_state(cli):
    """The stored run had all of the task's parameters in one group, the frozen one included."""
    stored = Path(__file__).parents[1] / "formats/format_1"
    shutil.copytree(stored / "task_module", "run")
    cli("resume", "run")
    expected = torch.load(stored / "task_module_weights.pt", weights_only=True)
    for part in ("model", "task"):
        trained = {k: v for k, v in expected[part].items() if k.endswith(("weight", "bias"))}
        torch.testing.assert_close({k: checkpoint("run")[part][k] for k in trained}, trained)


class HoldsAHead(Stoppable):
    def __init__(self):
        self.head = nn.Linear(3, 3)


def test_a_head_that_nothing_trains_is_refused(refused):
    assert "neither trained nor saved" in refused("plan", *own(task=HoldsAHead))


# What is saved can be loaded


class NumpyCurve:
    def __call__(self, step):
        return np.cos(np.float64(step) / 10)


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.state = {"gain": np.float32(1.1), "history": (np.arange(2, dtype=np.uint16), "text")}

    def forward(self, inputs):
        if self.training:
            self.state["gain"] *= np.float32(0.99)
        return super().forward(inputs) * float(self.state["gain"])

    def get_extra_state(self):
        return dict(self.state)

    def set_extra_state(self, state):
        assert type(state["gain"]) is np.float32 and state["history"][0].dtype == np.uint16
        self.state = dict(state)


def test_numpy_values_resume_and_fork_and_the_file_loads_in_plain_torch(cli, interrupted):
    overrides = (*own(Scaled), "ema_decay=0.9", "lr=mine")
    put("own/lr/mine.yaml", json.dumps(node(NumpyCurve)))
    cli("train", *overrides, "hydra.run.dir=whole")
    interrupted(3, "train", *overrides, RUN)
    cli("fork", "run", "hydra.run.dir=fork")
    cli("fork", "run", "--weights-only", "hydra.run.dir=from_weights")
    cli("resume", "run")
    assert weights("run")["weight"].equal(weights("whole")["weight"])
    assert weights("fork")["weight"].equal(weights("whole")["weight"])
    assert weights("from_weights")["_extra_state"]["gain"] == pytest.approx(1.1 * 0.99**11)


def test_a_format_1_checkpoint_with_a_numpy_rate_opens(cli, interrupted):
    interrupted(3, "train", *own(), RUN)
    torch.save(checkpoint("run") | {"format": 1, "lr": np.float64(0.1)}, "run/checkpoints/last.pt")
    assert "at step 3" in cli("resume", "run").out


class Unloadable(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

    def get_extra_state(self):
        return {"where": Path("here")}


class WriteOnly(Unloadable):
    def get_extra_state(self):
        return 1


class OddState(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["recent"] = collections.deque([1])


def test_a_state_that_could_not_be_loaded_is_refused_by_name(refused):
    assert "model._extra_state.where would hold a PosixPath" in refused("plan", *own(Unloadable))
    assert "cannot load its own state_dict" in refused("plan", *own(WriteOnly))
    message = refused("train", *own(optimizer=node(OddState, lr=1)), RUN)
    assert "recent would hold a deque" in message and summary("run")["step"] == 1


def test_damaged_checkpoints_bring_no_advice_to_delete_any(interrupted, refused):
    interrupted(1, "train", *own(), RUN)
    put("run/checkpoints/last.pt", b"nothing")
    assert "another hydra.run.dir" in (message := refused("resume", "run"))
    assert "remove" not in message


# EMA


def in_bf16():
    return mlp().bfloat16()


def test_the_ema_of_bf16_weights_is_kept_in_fp32(cli):
    every_step = ("schedule.checkpoint_every=1batch", "checkpoint.keep=8")
    cli("train", *own(in_bf16), "precision=bf16", "ema_decay=0.999", *every_step, RUN)
    average = fresh(in_bf16)[0].weight.detach().double()
    for name in [*(f"step-{n}" for n in range(1, 8)), "last"]:
        average = 0.999 * average + 0.001 * weights("run", name)["0.weight"].double()
    torch.testing.assert_close(checkpoint("run")["ema"]["0.weight"], average.float())


class Cached(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("table", None, persistent=False)
        self.register_buffer("seen", torch.zeros(0))

    def forward(self, inputs):
        if self.table is None:
            self.table = torch.arange(4).sin()
            self.register_buffer("first", getattr(self, "first", inputs[0].clone()))
        if self.training:
            self.seen = torch.cat([self.seen, inputs[:1, 0]])
        return super().forward(inputs + self.table + self.first + self.seen.mean())


def test_buffers_that_appear_or_grow_work_with_the_ema_and_a_resume(cli, interrupted):
    overrides = (*own(Cached), "ema_decay=0.5")
    cli("train", *overrides, "hydra.run.dir=whole")
    torch.testing.assert_close(weights("whole"), sgd_loop(fresh(Cached)))
    interrupted(3, "train", *overrides, RUN)
    cli("resume", "run")
    assert_same_run("run", "whole")
    assert f"{column('run', 'val/ema/loss')[-1]:.4f}" in cli("eval", "run", "--checkpoint=last").out


# Lazy, sparse and tied weights


def lazy():
    return nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Linear(8, 3))


def test_lazy_modules_train_as_the_same_model_with_its_sizes_given(cli):
    cli("train", *own(lazy), "optimizer.lr=0", "hydra.run.dir=initial")
    cli("train", *own(lazy), "ema_decay=0.5", RUN)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
    first = {k: v for k, v in weights("initial").items() if k.endswith(("weight", "bias"))}
    model.load_state_dict(first, strict=False)
    torch.testing.assert_close(weights("run"), sgd_loop(model))
    assert "val/ema/loss" in cli("eval", "run").out


class Bag(nn.Module):
    def __init__(self, sparse=True, lazy=False):
        super().__init__()
        self.table = nn.Embedding(40, 3, sparse=sparse)
        self.head = nn.LazyLinear(3) if lazy else nn.Identity()

    def forward(self, inputs):
        return self.head(self.table((inputs * 2).long().clamp(0, 9) + torch.arange(4) * 10).sum(1))


def test_sparse_gradients_are_clipped_as_dense_ones_are(cli):
    cli("train", *own(Bag), "clip_grad_norm=0.3", RUN)
    torch.testing.assert_close(weights("run"), sgd_loop(fresh(lambda: Bag(False)), clip=0.3))


@pytest.mark.slow
@pytest.mark.parametrize("idle", [[], ["micro_batch_size=8"]])
def test_lazy_modules_and_sparse_gradients_train_on_two_ranks(cli, idle):
    overrides = (*own(node(Bag, lazy=True)), "clip_grad_norm=0.3", *idle)
    cli("train", *overrides, RUN)
    on_two_ranks(*overrides)
    torch.testing.assert_close(weights("two"), weights("run"))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(3, 4), nn.Linear(4, 4), nn.Linear(4, 3)
        self.head.weight = self.embed.weight

    def forward(self, inputs):
        return self.head(self.mix(inputs) + self.embed((inputs[:, 3] > 1).long()))


@pytest.mark.parametrize("name", ["embed", "head"])
def test_a_tied_weight_is_frozen_by_either_name(cli, name):
    said = cli("train", *own(Tied), f"+param_groups.lr_scale.{name}=0", RUN).out
    assert "embed.weight and head.weight are one weight" in said
    assert weights("run")["head.weight"].equal(fresh(Tied).head.weight)


# The best metric


class Reports(Stoppable):
    """Its metric rises with each validation. TOY_EARLY says what the first one gives."""

    def metrics(self, outputs):
        early = os.environ.get("TOY_EARLY")
        if early == "always nan" or (early and self.calls <= 4):
            return {"iou": float("nan")}
        return dict.fromkeys(["error", "mae", "bits_per_token", "wer", "iou", "power"], self.calls)


@pytest.mark.parametrize(
    ("overrides", "step", "said"),
    [
        *(
            (f"best.metric=val/{name}", 4, "lowest")
            for name in ("error", "mae", "bits_per_token", "wer")
        ),
        ("best.metric=val/power best.mode=max", 8, "highest val/power"),
        ("best.metric=val/error best.mode=max", 8, "highest val/error\n"),
    ],
)
def test_best_pt_goes_the_way_that_the_plan_says(cli, overrides, step, said):
    assert said in cli("train", *own(task=Reports), *overrides.split(), RUN).out
    assert checkpoint("run", "best")["step"] == step


@pytest.mark.parametrize("early", ["nan", "always nan"])
def test_a_metric_that_is_nan_is_said_and_costs_no_checkpoint(cli, monkeypatch, early):
    monkeypatch.setenv("TOY_EARLY", early)
    said = cli("train", *own(task=Reports), "best.metric=val/iou", RUN).out
    assert "step 4 cannot be best.pt" in said and checkpoint("run", "step-4")["step"] == 4
    assert (
        "There is no best.pt" in said
        if early == "always nan"
        else summary("run")["best"]["step"] == 8
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "metric"), [("best.metric=val/mae", "val/mae"), ("dataset.val=null", "train/loss")]
)
def test_a_search_minimizes_an_error_and_without_validation_the_training_loss(
    cli, override, metric
):
    pytest.importorskip("optuna")
    search = ("search=optuna", "search.trials=3", "optimizer.lr=interval(0.001,0.3)")
    said = cli("train", "-m", *own(task=Errors), override, *search, "hydra.sweep.dir=sweep").out
    found = [read_json(path) for path in Path("sweep").glob("*/summary.json")]
    values = [(each["best"] or each["last"])[metric] for each in found]
    assert f"Best trial: {min(values):.4f}" in said and min(values) < max(values)


class Errors(Stoppable):
    def evaluate(self, model, batch):
        return {"mae": self.loss(model, batch)[0]}


# torchmetrics, and buffers across ranks


class WithTorchmetrics(Headed):
    def __init__(self):
        import torchmetrics

        super().__init__()
        kinds = {
            "auroc": torchmetrics.AUROC,
            "f1": torchmetrics.F1Score,
            "precision": torchmetrics.Precision,
        }
        self.running = torchmetrics.MetricCollection(
            {
                name: kind(task="multiclass", num_classes=3, average="macro")
                for name, kind in kinds.items()
            }
        )
        self.total = torchmetrics.SumMetric()

    def evaluate(self, model, batch):
        self.running.update(self.logits(model, batch[0]).softmax(1), batch[1])
        return {"loss": self.loss(model, batch)[0], "labels": batch[1]}

    def metrics(self, outputs):
        import torchmetrics

        self.total.update(outputs["labels"])
        (on_the_spot := torchmetrics.SumMetric()).update(outputs["labels"])
        found = {
            **self.running.compute(),
            "total": self.total.compute(),
            "spot": on_the_spot.compute(),
        }
        self.running.reset(), self.total.reset()
        return found


@pytest.mark.slow
def test_torchmetrics_and_a_tasks_buffers_give_the_one_rank_value_on_two_ranks():
    torchmetrics = pytest.importorskip("torchmetrics")
    on_two_ranks(*own(task=WithTorchmetrics), "ema_decay=0.5", "val_batch_size=4")
    saved, last, (inputs, labels) = checkpoint("two"), summary("two")["last"], whole(Blobs(11))
    (task := WithTorchmetrics().eval()).load_state_dict(saved["task"])
    for part, prefix in (("model", "val/"), ("ema", "val/ema/")):
        (model := mlp()).load_state_dict(saved[part])
        logits = task.logits(model, inputs).detach()
        assert last[f"{prefix}loss"] == pytest.approx(
            functional.cross_entropy(logits, labels).item()
        )
        assert last[f"{prefix}total"] == last[f"{prefix}spot"] == labels.sum()
        for name, function in {
            "auroc": "auroc",
            "f1": "f1_score",
            "precision": "precision",
        }.items():
            options = {"task": "multiclass", "num_classes": 3, "average": "macro"}
            expected = getattr(torchmetrics.functional, function)(
                logits.softmax(1), labels, **options
            )
            assert last[prefix + name] == pytest.approx(expected.item())


# Precision and ignored labels


def test_under_bf16_the_triplet_loss_takes_its_distances_in_fp32():
    close = 1 + 0.02 * torch.randn(48, 16, generator=torch.Generator().manual_seed(0))
    batch, task = (close, torch.arange(48) % 6), MetricLearning()
    with torch.autocast("cpu", torch.bfloat16):
        loss, _ = task.loss(nn.Identity(), batch)
    assert loss == task.loss(nn.Identity(), batch)[0]


class Overflowing(Blobs):
    def __getitem__(self, record):
        inputs, label = super().__getitem__(record)
        is_huge = len(self) == 32 and record in json.loads(os.environ["TOY_HUGE"])
        return inputs * 1e6 if is_huge else inputs, label


def test_under_fp16_a_loss_that_is_not_finite_skips_its_step_and_leaves_no_trace(cli, monkeypatch):
    monkeypatch.setenv("TOY_HUGE", "[26]")
    overrides = (*own(normed, data=Overflowing), "precision=fp16", "schedule.log_every=1batch")
    cli("train", *overrides, "schedule.checkpoint_every=1batch", "checkpoint.keep=8", RUN)
    before, after = (
        {k: v for k, v in weights("run", n).items() if "tracked" not in k}
        for n in ("step-3", "step-4")
    )
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert column("run", "train/skipped_steps") == [1, 1, 1, 1, 2]
    assert None not in column("run", "val/loss")


def test_under_fp16_only_several_such_steps_in_a_row_end_the_run(refused, monkeypatch):
    monkeypatch.setenv("TOY_HUGE", "[0, 8, 16, 24]")
    assert "5th step in a row at step 5" in refused(
        "train", *own(data=Overflowing), "precision=fp16", RUN
    )


class Steep(Stoppable):
    def loss(self, model, batch):
        loss, weight = super().loss(model, batch)
        return loss.float() * 1000, weight


def test_the_steps_that_the_scaler_skips_to_find_its_scale_do_not_count(cli):
    cli("train", *own(task=Steep), "precision=fp16", "optimizer.lr=1e-5", RUN)
    assert checkpoint("run")["scaler"]["scale"] <= 2**16 / 2**6


class PartlyLabelled(Blobs):
    def __getitem__(self, record):
        return self.x[record], -100 if record % 3 else self.targets[record]


def test_the_shipped_task_leaves_ignored_labels_out_of_its_means(cli):
    cli("train", *own(task=Classification, data=PartlyLabelled), "micro_batch_size=2", RUN)
    model = fresh(mlp)
    torch.testing.assert_close(weights("run"), sgd_loop(model, data=PartlyLabelled))
    (inputs, labels), last = whole(PartlyLabelled(11)), summary("run")["last"]
    assert last["val/loss"] == pytest.approx(functional.cross_entropy(model(inputs), labels).item())
    assert last["val/accuracy"] == (model(inputs).argmax(1) == labels).sum().item() / 4
