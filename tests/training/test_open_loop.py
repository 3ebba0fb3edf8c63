"""Sums, phases, hooks and rates, against plain PyTorch loops on the same batches."""

import math
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler

from evenstep.rng import seed_globals
from evenstep.training import from_mean
from support.files import put
from support.runs import assert_same_run, checkpoint, column, rows, steps_with, summary, weights
from toys.own import Blobs, StopAt, Stoppable, batches, mlp, node, own
from toys.ranks import own_on_ranks

RUN, EACH = "hydra.run.dir=run", "schedule.log_every=1batch"


def fresh(make):
    seed_globals(0, "model", 0)
    return make()


def sgd(parameters, lr=0.1):
    return torch.optim.SGD(parameters, lr=lr, momentum=0.9)


def plain_step(model, optimizers, batch, clip=math.inf):
    model.zero_grad()
    functional.cross_entropy(model(batch[0]), batch[1]).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), clip)
    for optimizer in optimizers:
        optimizer.step()
    return float(norm)


def with_callbacks(**callbacks):
    return {"callbacks": {**callbacks, "stop": node(StopAt, step=5)}}


def assert_resumes_to_the_same_bits(cli, *overrides):
    cli("train", *overrides, "hydra.run.dir=broken", status=75)
    cli("resume", "broken")
    assert_same_run("broken", "run")


# Sums


class Counting(Stoppable):
    def loss(self, model, batch):
        sums = {"first": batch[0][:, 0].sum()}
        if twos := int((batch[1] == 2).sum()):  # absent from some micro-batches
            sums["twos"] = twos
        return *super().loss(model, batch), sums


@pytest.mark.parametrize("micro", ["null", "1", "3"])
def test_extra_sums_are_means_over_the_steps_since_the_last_row(cli, interrupted, micro):
    overrides = (*own(task=Counting), f"micro_batch_size={micro}", "schedule.log_every=4batches")
    interrupted(2, "train", *overrides, RUN)
    cli("resume", "run")
    data = Blobs(32)
    assert column("run", "train/first") == pytest.approx([float(data.x[:, 0].mean())] * 2)
    assert column("run", "train/twos") == [data.targets.count(2) / 32] * 2


@pytest.mark.parametrize("clip", [math.inf, 0.2])
def test_the_gradient_norm_is_that_of_the_logged_step_before_clipping(cli, clip):
    clipping = [] if clip == math.inf else [f"clip_grad_norm={clip}"]
    cli("train", *own(), *clipping, "schedule.log_every=2batches", "micro_batch_size=3", RUN)
    optimizer = sgd((model := fresh(mlp)).parameters())
    norms = [plain_step(model, [optimizer], batch, clip) for batch in batches(Blobs())]
    assert column("run", "train/grad_norm") == pytest.approx(norms[1::2], rel=1e-4)


class Mean:
    def loss(self, model, batch):
        return functional.cross_entropy(model(batch[0]), batch[1]), len(batch[1])


class Wrapped(Mean):
    def loss(self, model, batch):
        return from_mean(*super().loss(model, batch))


def test_a_mean_is_refused_and_from_mean_mends_it(cli, refused):
    assert "from_mean" in refused("plan", *own(task=Mean))
    assert "Warning" not in cli("train", *own(task=Wrapped), "micro_batch_size=3", RUN).out
    optimizer = sgd((model := fresh(mlp)).parameters())
    for batch in batches(Blobs()):
        plain_step(model, [optimizer], batch)
    torch.testing.assert_close(weights("run"), model.state_dict())


# Several optimizers


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
        self.critic = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


class Adversarial:
    """The noise is a function of the records, so that a plain loop can have the same."""

    def __init__(self):
        self.phases = {"critic": self.critic, "generator": self.generator}

    def critic(self, model, batch):
        fake = model.critic(model.generator((9 * batch[0]).sin()))
        losses = functional.softplus(-model.critic(batch[0])) + functional.softplus(fake)
        return losses.sum(), len(losses), {"fake": fake.sum()}

    def generator(self, model, batch):
        losses = functional.softplus(-model.critic(model.generator((9 * batch[0]).sin())))
        return losses.sum(), len(losses)


def gan(name="own", **optimizers):
    default = {
        "critic": node("torch.optim.Adam", lr=0.02, params=["critic"]),
        "generator": node("torch.optim.Adam", lr=0.01, params=["generator"], every=3),
    }
    top = {"optimizers": default | optimizers, **with_callbacks()}
    return *own(Pair, Adversarial, name=name, top=top), "clip_grad_norm=0.3"


def plain_gan():
    model, task = fresh(Pair), Adversarial()
    optimizers = {
        "critic": torch.optim.Adam(model.critic.parameters(), 0.02),
        "generator": torch.optim.Adam(model.generator.parameters(), 0.01),
    }
    for step, batch in enumerate(batches(Blobs()), 1):
        for name in ["critic", "generator"][: 1 + (step % 3 == 0)]:
            model.zero_grad()
            (task.phases[name](model, batch)[0] / 8).backward()
            nn.utils.clip_grad_norm_(getattr(model, name).parameters(), 0.3)
            optimizers[name].step()
    return model.state_dict()


@pytest.mark.parametrize("micro", ["null", "3"])
def test_a_gan_equals_a_plain_loop(cli, micro):
    cli("train", *gan(), EACH, f"micro_batch_size={micro}", RUN)
    torch.testing.assert_close(weights("run"), plain_gan())
    for name in ("loss", "grad_norm"):
        assert steps_with("run", f"train/generator/{name}") == [3, 6]
    assert len(column("run", "train/critic/fake")) == 8


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_gan_resumes_to_the_same_bits(cli, precision):
    overrides = (*gan(), f"precision={precision}", "ema_decay=0.5", "schedule.log_every=4batches")
    cli("train", *overrides, RUN)
    assert_resumes_to_the_same_bits(cli, *overrides)
    assert not weights("run")["critic.0.weight"].equal(fresh(Pair).critic[0].weight)


@pytest.mark.parametrize(
    ("optimizers", "said"),
    [
        ({"generator": None}, "no optimizer of that name"),
        ({"critic": node("torch.optim.Adam", lr=1, params=["critic.0"])}, "never be trained"),
        ({"critic": node("torch.optim.Adam", lr=1, params=["critik"])}, "Did you mean critic?"),
        ({"critic": node("torch.optim.Adam", lr=1, params=["*"])}, "in the params of both"),
    ],
)
def test_optimizers_that_do_not_fit_the_phases_are_refused(refused, optimizers, said):
    assert said in refused("plan", *gan(**optimizers))


def test_muon_beside_adamw_equals_a_plain_loop_and_resumes(cli):
    muon = node("torch.optim.Muon", lr=0.02, params=["0", "2"], ndim=2)
    top = {"optimizers": {"muon": muon}, **with_callbacks()}
    overrides = (*own(optimizer=node("torch.optim.AdamW", lr=0.01), top=top), "clip_grad_norm=0.2")
    cli("train", *overrides, RUN)
    model = fresh(mlp)
    both = [
        torch.optim.AdamW([model[0].bias, model[2].bias], 0.01),
        torch.optim.Muon([model[0].weight, model[2].weight], 0.02),
    ]
    for batch in batches(Blobs()):
        plain_step(model, both, batch, 0.2)
    torch.testing.assert_close(
        weights("run"), model.state_dict(), atol=1e-3, rtol=0
    )  # Muon is bf16
    assert_resumes_to_the_same_bits(cli, *overrides)


def test_layer_decay_gives_timms_rates(cli):
    timm = pytest.importorskip("timm")
    from timm.optim import param_groups_layer_decay

    options = {"img_size": 28, "patch_size": 14, "embed_dim": 6, "depth": 3, "in_chans": 1}
    vit = node("timm.create_model", model_name="vit_tiny_patch16_224", num_classes=10, **options)
    put("conf/model/vit.yaml", str(vit))
    fixed = ("--config-dir=conf", "model=vit", "lr=constant", "debug=smoke", "optimizer.lr=1e-3")
    assert "3 layers" in cli("train", *fixed, "param_groups.layer_decay=0.5", RUN).out
    saved = checkpoint("run")
    groups = zip(saved["optimizer_layout"], saved["optimizer"]["param_groups"], strict=True)
    model = timm.create_model("vit_tiny_patch16_224", **options)
    names = {each: name for name, each in model.named_parameters()}
    theirs = param_groups_layer_decay(model, layer_decay=0.5)
    expected = {names[p]: 1e-3 * group["lr_scale"] for group in theirs for p in group["params"]}
    expected |= {"norm.weight": 1e-3, "norm.bias": 1e-3}  # timm counts them to the last block
    assert {name: group["lr"] for own_names, group in groups for name in own_names} == expected


# Hooks


class Diary:
    def __init__(self):
        self.lines = []

    def _note(self, hook, context):
        self.lines.append(f"{hook} {context.step} {torch.rand(()).item()}")

    def on_start(self, context):
        Path("started").write_text(f"{context.step} {len(self.lines)}")

    def before_step(self, context):
        self._note("before", context)

    def before_optimizer_step(self, context):
        self._note("optimizer", context)

    def after_step(self, context):
        self._note("after", context)
        if context.every("3batches"):
            context.log({"lines": len(self.lines), "share": context.progress})
            context.log_text("diary/all", "\n".join(self.lines))

    def after_validation(self, context, metrics):
        self._note("validated", context)
        context.log({"val/mine": -abs(context.step - 4) + 0 * metrics["val/loss"]})

    def on_end(self, context):
        context.log({"ended": 1})

    def state_dict(self):
        return {"lines": self.lines}

    def load_state_dict(self, state):
        self.lines = state["lines"]


def test_hooks_run_in_order_and_their_state_draws_and_logs_survive_a_resume(cli):
    overrides = (
        *own(top=with_callbacks(diary=node(Diary))),
        "best.metric=val/mine",
        "best.mode=max",
    )
    cli("train", *overrides, RUN)
    lines = checkpoint("run")["callbacks"]["callbacks.diary"]["lines"]
    expected = [
        f"{hook} {step}"
        for step in range(1, 9)
        for hook in ["before", "optimizer", "after", "validated"][: 3 + (step % 4 == 0)]
    ]
    assert [line.rpartition(" ")[0] for line in lines] == expected
    assert len({line.split()[2] for line in lines}) == len(lines)
    assert column("run", "step") == [3, 4, 6, 8] and column("run", "share") == [3 / 8, 6 / 8, 1]
    assert "train/loss" not in rows("run")[0] and rows("run")[-1]["ended"] == 1
    assert summary("run")["best"]["step"] == 4

    assert_resumes_to_the_same_bits(cli, *overrides)
    assert Path("started").read_text() == "5 16"
    for step in (3, 6, 8):
        name = f"media/diary/all/{step:08d}.txt"
        assert Path("broken", name).read_text() == Path("run", name).read_text()


class StopsEarly:
    def before_step(self, context):
        if context.step == 3 and context.rank == context.world_size - 1:
            context.stop()


def test_stop_validates_saves_and_finishes(cli):
    cli("train", *own(top={"callbacks": {"early": node(StopsEarly)}}), RUN)
    assert (summary("run")["status"], checkpoint("run", "best")["step"]) == ("finished", 3)
    assert "finished already" in cli("resume", "run").out


class Thaw:
    """As people write it: at one step, with no state."""

    def on_start(self, context):
        if context.step == 0:
            context.model[0].requires_grad_(False)

    def before_step(self, context):
        if context.step == 4:
            context.model[0].requires_grad_(True)

    def on_end(self, context):
        torch.save(context.model.state_dict(), f"{context.folder.name}.{context.rank}.pt")


def frozen_mlp():
    (model := mlp())[0].requires_grad_(False)
    return model


def plain_thaw():
    optimizer = sgd((model := fresh(frozen_mlp)).parameters())
    for step, batch in enumerate(batches(Blobs()), 1):
        model[0].requires_grad_(step >= 4)
        plain_step(model, [optimizer], batch)
    return model.state_dict()


FREEZE = node("evenstep.callbacks.Freeze", modules=["0"], until="3batches")


@pytest.mark.parametrize(("model", "callback"), [(mlp, FREEZE), (frozen_mlp, node(Thaw))])
def test_a_layer_that_is_unfrozen_is_trained_from_then_on(cli, model, callback):
    overrides = own(model, top=with_callbacks(thaw=callback))
    cli("train", *overrides, RUN)
    torch.testing.assert_close(weights("run"), plain_thaw())
    assert_resumes_to_the_same_bits(cli, *overrides)
    cli("fork", "run", "optimizer.lr=0.05", "schedule.length=9batches", "hydra.run.dir=fork")
    assert {group["lr"] for group in checkpoint("fork")["optimizer"]["param_groups"]} == {0.05}


def normed():
    return nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), nn.Linear(4, 3))


def test_a_frozen_batch_norm_stays_in_eval_mode_across_validations_and_a_resume(cli):
    overrides = own(normed, top=with_callbacks(freeze=FREEZE | {"until": "6batches"}))
    cli("train", *overrides, RUN)
    assert weights("run")["0.1.num_batches_tracked"] == 2
    assert_resumes_to_the_same_bits(cli, *overrides)


class Lightning:
    def on_train_batch_end(self, trainer):
        pass


class Grows:
    def on_start(self, context):
        context.model.teacher = nn.Linear(1, 1)


@pytest.mark.parametrize(("kind", "said"), [(Lightning, "none of the hooks"), (Grows, "__init__")])
def test_a_callback_that_cannot_work_is_refused(refused, kind, said):
    assert said in refused("train", *own(top={"callbacks": {"mine": node(kind)}}), RUN)


def test_the_shipped_observers_leave_the_training_as_it_was(cli):
    fixed = ("train", "schedule.length=6batches", "schedule.validate_every=3batches")
    fixed += ("model.dropout=0.2", "model.width=4", "ema_decay=0.5", "launch=cpu")
    cli(*fixed, "hydra.run.dir=plain")
    cli(*fixed, "callbacks=[samples,memory,profiler]", "callbacks.profiler.steps=1", RUN)
    assert_same_run("run", "plain")
    assert sorted(path.stem for path in Path("run/media/samples").iterdir()) == [
        "00000003",
        "00000006",
    ]
    assert "aten::" in next(Path("run/profiler").iterdir()).read_text()
    assert 0.1 < column("run", "perf/host_gib")[0] < 64


@pytest.mark.slow
def test_two_ranks_give_the_same_with_phases_sums_an_unfreeze_and_a_stop(cli):
    thaw = own(frozen_mlp, name="thaw", top=with_callbacks(thaw=node(Thaw)))
    sums = (*own(task=Counting, name="sums"), "micro_batch_size=8", EACH)  # rank 1 is idle
    early = own(name="early", top={"callbacks": {"early": node(StopsEarly)}})
    runs = {"gan": (*gan(), "micro_batch_size=3"), "thaw": thaw, "sums": sums, "early": early}
    broken = {f"broken_{n}{again}": runs[n] for n in ("gan", "thaw") for again in ("", "+")}
    own_on_ranks(2, runs | broken)
    torch.testing.assert_close(weights("gan"), plain_gan())
    torch.testing.assert_close(weights("thaw"), plain_thaw())
    for name in ("gan", "thaw"):
        assert_same_run(f"broken_{name}", name)
    first, second = (torch.load(f"broken_thaw.{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    cli("train", *sums, RUN)
    assert rows("sums") == [pytest.approx(row, rel=1e-5) for row in rows("run")]
    assert (summary("early")["status"], summary("early")["step"]) == ("finished", 3)


# Rates


def with_lr(lr, **top):
    put("own/lr/own.yaml", str(lr))
    return *(e for e in own(top=with_callbacks() | top) if e != "lr=constant"), "lr=own", EACH


@pytest.mark.parametrize(
    ("name", "given", "offered"),
    [
        ("OneCycleLR", {}, {"max_lr": 0.1, "total_steps": 8}),
        ("CosineAnnealingWarmRestarts", {"T_0": 3, "eta_min": 0.01}, {}),
        ("MultiStepLR", {"milestones": [2, 6]}, {}),
    ],
)
def test_a_torch_scheduler_gives_a_plain_loops_weights_and_resumes(cli, name, given, offered):
    overrides = with_lr(node(f"torch.optim.lr_scheduler.{name}", **given))
    cli("train", *overrides, RUN)
    optimizer, rates = sgd((model := fresh(mlp)).parameters()), []
    scheduler = getattr(lr_scheduler, name)(optimizer, **given, **offered)
    for batch in batches(Blobs()):
        rates.append(scheduler.get_last_lr()[0])
        plain_step(model, [optimizer], batch)
        scheduler.step()
    assert column("run", "lr") == pytest.approx(rates, rel=1e-12)
    torch.testing.assert_close(weights("run"), model.state_dict())
    assert_resumes_to_the_same_bits(cli, *overrides)


def test_wsd_rises_stays_and_falls(cli):
    cli("train", *with_lr(node("evenstep.clock.WSD", warmup="2batches", decay="50%")), RUN)
    assert column("run", "lr") == pytest.approx([0.05, 0.1, 0.1, 0.1, 0.1, 0.075, 0.05, 0.025])


@pytest.mark.parametrize("kind", ["evenstep.clock.Plateau", lr_scheduler.ReduceLROnPlateau])
def test_plateau_follows_the_scores_as_torch_does(cli, refused, kind):
    options = {"patience": 1, "factor": 0.5, "threshold": 0.3}
    overrides = (*with_lr(node(kind, **options)), "schedule.validate_every=1batch")
    assert "depends on the scores" in cli("train", *overrides, RUN).out
    scheduler, rates = lr_scheduler.ReduceLROnPlateau(sgd(mlp().parameters()), **options), []
    for score in column("run", "val/loss"):
        rates.append(scheduler.get_last_lr()[0])
        scheduler.step(score)
    assert column("run", "lr") == pytest.approx(rates) and rates[5] < 0.1
    cli("train", *overrides, "hydra.run.dir=broken", status=75)
    assert "must stay 1batch" in refused("resume", "broken", "schedule.validate_every=2batches")
    cli("resume", "broken")
    assert_same_run("broken", "run")
