"""BatchNorm and `batch_loss` see the step's whole batch, on any ranks and with any cut."""

import math
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.nn import functional

from evenstep.rng import seed_globals
from support.runs import assert_same_run, checkpoint, column, summary, weights
from toys.own import Blobs, StopAt, Stoppable, batches, node, own, whole
from toys.ranks import own_on_ranks

RUN = "hydra.run.dir=run"
STEPS = ("schedule.length=5batches", "schedule.log_every=1batch")


class NormAndAct(nn.BatchNorm1d):
    def forward(self, inputs):
        return super().forward(inputs).tanh()


class Untracked(nn.BatchNorm1d):
    def forward(self, inputs):
        return super().forward(inputs) if self.training else inputs


class Normed(nn.Module):
    """Every kind of BatchNorm, and a scalar."""

    def __init__(self):
        super().__init__()
        first = nn.Sequential(nn.Linear(4, 9), NormAndAct(9, eps=0.1, momentum=None))
        second = nn.Sequential(
            nn.Linear(9, 6), Untracked(6, 0.1, affine=False, track_running_stats=False)
        )
        self.blocks, self.lazy = nn.Sequential(first, second), nn.LazyBatchNorm1d(0.1)
        self.head, self.scale = nn.Linear(6, 3), nn.Parameter(torch.tensor(1.0))

    def forward(self, inputs):
        return self.scale * self.head(self.lazy(self.blocks(inputs)))


class OwnNorm(nn.Module, Stoppable):
    """Its hook runs the model on rank 0 alone, which would hang if that were synced."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3, 0.1)

    def logits(self, model, inputs):
        return self.norm(model(inputs))

    def after_step(self, context):
        if context.rank == 0:
            self.norm(Blobs().x[:, :3])


class Penalized(Stoppable):
    def loss(self, model, batch):
        logits = model(inputs := batch[0].clone().requires_grad_())
        loss = functional.cross_entropy(logits, batch[1], reduction="sum")
        if torch.is_grad_enabled():
            loss = loss + torch.autograd.grad(loss, inputs, create_graph=True)[0].square().sum()
        return loss, len(logits)


def efficientnet():
    import timm

    model = timm.create_model("test_efficientnet", num_classes=3, in_chans=1, bn_eps=0.1)
    return nn.Sequential(nn.Linear(4, 32 * 32), nn.Unflatten(1, (1, 32, 32)), model)


class Towers(nn.Module):
    def __init__(self, dropout=0.0, norm=False, width=8):
        super().__init__()
        middle = nn.BatchNorm1d(width, 0.1) if norm else nn.Identity()
        first = nn.Sequential(nn.Linear(4, width), middle, nn.Dropout(dropout), nn.Tanh())
        self.blocks = nn.Sequential(first, nn.Sequential(nn.Linear(width, 5)))
        self.log_scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, inputs):
        return functional.normalize(self.blocks(inputs).float())


class InfoNCE:
    def encode(self, model, batch):
        return {"left": model(batch[0]), "right": model(batch[0].flip(1)), "odd": batch[1] == 1}

    def batch_loss(self, model, encoded):
        logits = model.log_scale.exp() * encoded["left"] @ encoded["right"].T
        losses = functional.cross_entropy(logits, torch.arange(len(logits)), reduction="none")
        counts = 1 + encoded["odd"]
        return (losses * counts).sum(), counts.sum(), {"plain": losses.sum()}


def plain_infonce(size, cut, skipped=0, **options):
    """One graph for the whole batch. Only the masks and BatchNorm's batches follow the `cut`."""
    seed_globals(0, "model", 0)
    model, task, losses = Towers(**options), InfoNCE(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for step, batch in enumerate(batches(Blobs(), 5, size)):
        parts = []
        for first in range(0, size, cut):
            seed_globals(0, "forward", size * step + first)
            parts.append(task.encode(model, [each[first : first + cut] for each in batch]))
        loss, weight, _ = task.batch_loss(
            model, {k: torch.cat([p[k] for p in parts]) for k in parts[0]}
        )
        optimizer.zero_grad()
        (loss / weight).backward()
        if step >= skipped:
            optimizer.step()
        losses.append(float(loss.detach() / weight))
    return model.eval(), losses


def assert_close_to(run, model, losses, tolerance=1e-5):
    expected = model.state_dict()
    found = {name: weights(run)[name] for name in expected}
    torch.testing.assert_close(
        found, dict(expected), atol=tolerance, rtol=0, msg=lambda m: f"{run}: {m}"
    )
    assert column(run, "train/loss") == pytest.approx(losses, abs=tolerance)


@pytest.mark.parametrize("cut", [8, 3, 1])
def test_infonce_has_the_gradient_of_one_plain_pass_with_the_same_masks(cli, cut):
    cli("train", *own(node(Towers, dropout=0.3), InfoNCE), *STEPS, f"micro_batch_size={cut}", RUN)
    model, losses = plain_infonce(8, cut, dropout=0.3)
    assert_close_to("run", model, losses)
    task, val = InfoNCE(), whole(Blobs(11))
    with torch.no_grad():  # each batch_size records in turn
        parts = [[each[at : at + 8] for each in val] for at in (0, 8)]
        sums = [task.batch_loss(model, task.encode(model, part)) for part in parts]
    expected = sum(each[0] for each in sums) / sum(each[1] for each in sums)
    assert summary("run")["last"]["val/loss"] == pytest.approx(float(expected), abs=1e-5)


def test_buffers_move_once_and_a_resume_and_a_replay_repeat_the_run(cli):
    top = {"callbacks": {"stop": node(StopAt, step=2)}}
    overrides = (
        *own(node(Towers, dropout=0.3, norm=True), InfoNCE, top=top),
        *STEPS,
        "micro_batch_size=4",
    )
    cli("train", *overrides, RUN)
    assert_close_to("run", *plain_infonce(8, 4, dropout=0.3, norm=True))
    cli("train", *overrides, "hydra.run.dir=broken", status=75)
    cli("resume", "broken")
    assert_same_run("broken", "run")
    assert "to the bit" in cli("replay", "broken", "--step=4", "--tolerance=0").out


def twice(step):
    step.backward()
    step.backward()
    step.optimize()


@pytest.mark.parametrize(
    ("more", "tolerance"),
    [("precision=bf16", 0.03), ("precision=fp16", 0.005), ("exact=true", 1e-5), ("twice", 1e-5)],
)
def test_it_goes_with_mixed_precision_exact_and_a_train_step(cli, more, tolerance):
    top = {"train_step": node(twice)} if more == "twice" else {}
    overrides = (*own(Towers, InfoNCE, top=top), *STEPS, "micro_batch_size=3", RUN)
    cli("train", *overrides, *([] if top else [more]))
    # fp16's scaler skips steps while it halves its first scale.
    skipped = 16 - math.log2(checkpoint("run")["scaler"].get("scale", 2**16))
    assert skipped <= 2
    assert_close_to("run", *plain_infonce(8, 8, skipped), tolerance)


class Saved:
    """Notes the most bytes of activations that autograd holds at a time."""

    now = most = 0

    def __init__(self, tensor):
        self.tensor, self.size = tensor.detach(), tensor.nbytes * (tensor.grad_fn is not None)
        Saved.now += self.size
        Saved.most = max(Saved.most, Saved.now)

    def __del__(self):
        Saved.now -= self.size


def test_the_memory_follows_the_micro_batch(cli):
    peaks = {}
    for cut in (64, 4):
        overrides = (
            *own(node(Towers, width=2048), InfoNCE),
            "batch_size=64",
            f"micro_batch_size={cut}",
        )
        Saved.most = 0
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            cli("train", *overrides, "schedule.length=1batch", f"hydra.run.dir=cut{cut}")
        peaks[cut] = Saved.most
    assert peaks[64] > 64 * 2048 * 4 and peaks[4] < peaks[64] / 4


class NoDict(InfoNCE):
    def encode(self, model, batch):
        return model(batch[0])


class Stacked(InfoNCE):
    def encode(self, model, batch):
        return {"views": model(torch.cat([batch[0], batch[0]]))}


class Ragged(InfoNCE):
    def encode(self, model, batch):
        return {"tokens": model(batch[0])[:, : len(batch[0])]}


class Both(Stoppable, InfoNCE):
    pass


class Mean(InfoNCE):
    def batch_loss(self, model, encoded):
        loss, weight, _ = super().batch_loss(model, encoded)
        return loss / weight, weight


class NoEncode:
    batch_loss = InfoNCE.batch_loss


@pytest.mark.parametrize(
    ("task", "said"),
    [
        (NoDict, "must return a dict of tensors"),
        (Stacked, "gives views the shape [6, 5], for 3 record(s)"),
        (Ragged, "other names, types or shapes"),
        (Both, "Keep one of them"),
        (Mean, "batch_loss returns a mean"),
        (NoEncode, "needs a method encode(model, batch)"),
    ],
)
def test_a_mistake_in_either_half_is_named(refused, task, said):
    assert said in refused("train", *own(Towers, task), "micro_batch_size=3", RUN)


class Branches(Normed):
    """From its `first` pass on, rank 1 skips a layer, or else drops that layer's output."""

    def __init__(self, first, drops=False):
        super().__init__()
        self.first, self.drops, self.passes, self.lazy = first, drops, 0, nn.BatchNorm1d(6)

    def forward(self, inputs):
        self.passes += torch.is_grad_enabled()
        features = self.blocks(inputs)
        differs = self.passes >= self.first and dist.get_rank() == 1
        if self.drops or not differs:
            normed = self.lazy(features)
        return self.head(features if differs else normed)


class Gathers(Stoppable):
    def logits(self, model, inputs):
        logits = model(inputs)
        if dist.is_initialized():
            dist.all_gather([torch.empty_like(logits) for _ in range(2)], logits.detach())
        return logits


class CallsABlock(InfoNCE):
    def batch_loss(self, model, encoded):
        return model.blocks[0](encoded["left"][:, :4]).sum(), len(encoded["left"])


FSDP = ("parallel=fsdp", "parallel.min_block_size=30")
SHORT = ("batch_size=10", "schedule.last_batch=short")  # the last batch leaves rank 2 no record


NO_OVERFLOW = ("precision=fp16", "batch_size=20")  # a smaller one overflows on some ranks


def normed_runs():
    adamw = node("torch.optim.AdamW", lr=0.01, eps=0.01)
    runs = {
        "uneven": (*own(Normed, OwnNorm, name="uneven"), *SHORT),
        "penalty": (*own(Normed, Penalized, name="penalty"), "optimizer.lr=0.01"),
        "recomputed": (*own(Normed, name="a"), "parallel.activation_checkpointing=true", FSDP[1]),
        "sharded": (*own(Normed, name="a"), *FSDP, *SHORT, "clip_grad_norm=0.5", "ema_decay=0.7"),
        "sharded_fp16": (*own(Normed, optimizer=adamw, name="b"), *FSDP, *NO_OVERFLOW),
        "sam": (*own(Normed, name="a"), "train_step=sam"),
    }
    if find_spec("timm"):
        runs["timm"] = (*own(efficientnet, name="timm"), "optimizer.lr=0.005")  # less chaotic
    return {name: (*overrides, *STEPS) for name, overrides in runs.items()}


# By name: the batch size, any cut, the model's options, and more overrides.
CONTRASTIVE = {
    "one_pass": (8, None, {"norm": True}, ()),
    "one_pass_sharded": (8, None, {"norm": True}, FSDP),
    "cut": (10, 3, {"dropout": 0.3}, ()),
    "cut_sharded": (10, 3, {"dropout": 0.3}, FSDP),
    "idle_rank": (8, 4, {"dropout": 0.3}, ()),
    "idle_rank_exact": (8, 4, {"dropout": 0.3}, ("exact=true",)),
}


def contrastive_runs():
    return {
        name: (
            *own(node(Towers, **options), InfoNCE, name=name),
            *(*STEPS, f"batch_size={size}", f"micro_batch_size={cut or 'null'}", *more),
        )
        for name, (size, cut, options, more) in CONTRASTIVE.items()
    }


def refused_runs():
    unused = "find_unused_parameters=true"
    return {
        "at_once": (*own(node(Branches, first=1), name="c"), unused),
        "later": (*own(node(Branches, first=4), name="d"), unused),
        "later_sharded": (*own(node(Branches, first=4), name="d"), *FSDP),
        "dropped": (*own(node(Branches, first=4, drops=True), name="e"), unused),
        "gathers": (*own(task=Gathers, name="f"), "micro_batch_size=2"),
        "gathers_in_validation": own(task=Gathers, name="f"),
        "gathers_uneven": (*own(task=Gathers, name="f"), "dataset.val=null", "batch_size=9"),
        "gathers_all": (*own(task=Gathers, name="f"), "dataset.val=null"),
        "block": (*own(Towers, CallsABlock, name="g"), *FSDP, "dataset.val=null"),
    }


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    """A folder for each number of ranks, with every run in it."""
    folders = {ranks: tmp_path_factory.mktemp(f"ranks{ranks}") for ranks in (2, 3)}
    with pytest.MonkeyPatch.context() as patch:
        for ranks, folder in folders.items():
            patch.chdir(folder)
            own_on_ranks(
                ranks, normed_runs() | contrastive_runs() | (refused_runs() if ranks == 2 else {})
            )
    return folders


@pytest.mark.slow
def test_batchnorm_on_2_and_3_ranks_is_torchs_own_on_one(cli, on_ranks):
    for name, overrides in normed_runs().items():
        cli("train", *overrides, f"hydra.run.dir={name}")
        tolerance = 5e-3 if "fp16" in name else 2e-5
        for folder in on_ranks.values():
            for part in ("model", "task", "ema"):
                ours, theirs = checkpoint(folder / name)[part], checkpoint(name)[part]
                torch.testing.assert_close(
                    ours, theirs, atol=tolerance, rtol=0, msg=f"{folder / name}: {{}}".format
                )
            for metric in ("train/loss", "train/grad_norm", "val/loss"):
                assert column(folder / name, metric) == pytest.approx(
                    column(name, metric), tolerance
                )
    shutil.copytree(on_ranks[3] / "uneven", "copy")
    alone = ("--step=3", "--tolerance=1e-5", "--trust", "launch.nproc=1")
    assert "are within" in cli("replay", "copy", *alone).out


@pytest.mark.slow
@pytest.mark.parametrize("name", CONTRASTIVE)
def test_infonce_on_2_and_3_ranks_is_one_plain_pass(on_ranks, name):
    size, cut, options, _ = CONTRASTIVE[name]
    model, losses = plain_infonce(size, cut or size, **options)
    for folder in on_ranks.values():
        assert_close_to(folder / name, model, losses)
    for metric in ("val/loss", "train/plain"):
        assert column(on_ranks[2] / name, metric) == pytest.approx(
            column(on_ranks[3] / name, metric), 1e-5
        )


@pytest.mark.slow
def test_what_would_hang_or_follow_the_ranks_is_refused(on_ranks):
    errors = {path.stem: path.read_text() for path in Path(on_ranks[2]).glob("*.error")}
    for name in ("at_once", "later", "later_sharded"):
        assert "only some ranks call lazy" in errors[name] and "micro_batch_size" in errors.pop(
            name
        )
    assert "only some ranks' loss uses a BatchNorm's output" in errors.pop("dropped")
    assert "batch_loss(model, encoded)" in errors.pop("gathers")
    assert "differ in size" in errors.pop("gathers_uneven")
    assert "in validation" in errors.pop("gathers_in_validation")
    assert "batch_loss calls blocks.0" in errors.pop("block")
    assert not errors
