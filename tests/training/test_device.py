"""What a GPU would show, on the meta device: it has no values, so reading one back raises."""

import sys
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from evenstep.config.experiment import build_experiment, build_trainer
from evenstep.distributed.buffers import BufferCopy
from evenstep.distributed.ranks import Ranks
from evenstep.runs.dry_run import dry_run
from evenstep.training.overflow import undo_if_overflowed
from support.files import class_folders
from support.runs import summary
from toys.own import Stoppable, node, own

META = torch.device("meta")
PHOTOS = "dataset=image_folder dataset.root=photos augment.size=8 batch_size=4"


class Watch(TorchDispatchMode):
    """Refuses mixed devices, and counts the kernels that neither model nor optimizer launches."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        tensors = [each for each in tree_leaves((arguments, options)) if torch.is_tensor(each)]
        devices = {each.device.type for each in tensors if each.ndim}
        assert len(devices) < 2 or function is torch.ops.aten.copy_.default, function
        if (
            any(each.is_meta for each in tensors)
            and not function.is_view
            and not _is_models_or_optimizers()
        ):
            self.counts[str(function)] += 1
        return function(*arguments, **(options or {}))


def _is_models_or_optimizers():
    frame = sys._getframe()
    while frame := frame.f_back:
        # torch's clipping is a loop on this device, and a few kernels on a GPU.
        if frame.f_code.co_name in ("summed_loss", "_engine_run_backward", "get_total_norm"):
            return True
        if "torch/optim" in frame.f_code.co_filename or "clip_grad" in frame.f_code.co_filename:
            return True
    return False


@contextmanager
def a_step_on_meta(*overrides):
    """Yields the counts of the second step."""
    for factory in dry_run([*overrides, "loader.workers=0"]):
        factory.ranks = Ranks(device=META)
        experiment = build_experiment(factory)
        trainer = build_trainer(experiment)
        trainer.batches.start(0)
        for step in (1, 2):
            with Watch() as watch:
                trainer.update(trainer.batches.of_step(step, next_log=0))
        trainer.batches.close()
        assert trainer.phases[0].losses.latest[0].is_meta
        yield watch.counts


@pytest.mark.parametrize(
    "overrides",
    [
        "loader=memory clip_grad_norm=1 ema_decay=0.9",
        "loader=workers optimizer=adamw micro_batch_size=16",
        "loader=threads augment=cutout augment.when.ramp=50%",
        "augment=none exact=true micro_batch_size=16",
        "augment=cutmix",
        "augment=mixup",
        "augment=randaugment batch_size=4",
        "experiment=metric_learning",
        "experiment=char_lm",
        "task=regression model.num_classes=1",
        f"loader=threads {PHOTOS}",
        f"loader=workers {PHOTOS}",
    ],
)
def test_a_step_reads_nothing_back_and_mixes_no_devices(overrides):
    class_folders("photos", 2)
    with a_step_on_meta(*overrides.split()) as counts:
        assert counts.total() < 100


def deep(layers):
    blocks = [each for _ in range(layers) for each in (nn.Linear(4, 4), nn.BatchNorm1d(4))]
    return nn.Sequential(*blocks, nn.Linear(4, 3))


class Weighted(Stoppable):
    def loss(self, model, batch):
        loss = super().loss(model, batch)[0]
        return loss, batch[1].sum(), {"again": loss}


@pytest.mark.parametrize("more", ["micro_batch_size=4", "micro_batch_size=2 exact=true"])
def test_the_engine_launches_no_kernel_for_each_parameter(more):
    found = []
    for layers in (2, 9):
        overrides = own(node(deep, layers=layers), Weighted)
        with a_step_on_meta(
            *overrides, "clip_grad_norm=1", "ema_decay=0.9", *more.split()
        ) as counts:
            found.append(counts)
    assert found[0] == found[1] and found[0]


class Reading(Stoppable):
    def loss(self, model, batch):
        return super().loss(model, batch)[0], int(batch[1].sum())


class Mixing(Stoppable):
    def loss(self, model, batch):
        return super().loss(model, (batch[0] + torch.ones(4), batch[1]))


@pytest.mark.parametrize("task", [Reading, Mixing])
def test_those_checks_can_fail(task):
    with pytest.raises((RuntimeError, AssertionError)), a_step_on_meta(*own(task=task)):
        pass


def test_skipping_an_overflow_reads_nothing_back():
    (model := deep(2).to(META))(torch.ones(2, 4, device=META)).sum().backward()
    with Watch() as watch:
        undo_if_overflowed(torch.ones((), device=META), BufferCopy(model), model.parameters())
    assert watch.counts["aten.mul_.Tensor"] == 1


class Hungry(Stoppable):
    def loss(self, model, batch):
        if len(batch[1]) > 5:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB.")
        return super().loss(model, batch)


def test_out_of_memory_names_a_size_that_works_and_profile_finds_the_largest(cli, refused):
    overrides = (*own(task=Hungry), "hydra.run.dir=run")
    assert "Try micro_batch_size=4" in refused("train", *overrides)
    assert "micro_batch_size=5" in cli("profile", *overrides, "--seconds=1").out
    overrides += ("micro_batch_size=4",)
    assert "Try val_batch_size=4" in refused("train", *overrides, "val_batch_size=8")
    cli("resume", "run", "val_batch_size=4")
    assert summary("run")["status"] == "finished"


class Switches:
    def on_start(self, context):
        assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.benchmark
        assert context.model.layer1[0].conv1.weight.stride(1) == 1
        context.stop()


def test_the_gpu_keys_reach_torch_and_are_put_back(cli):
    keys = ("tf32=true", "cudnn_benchmark=true", "channels_last=true", "model=resnet18")
    small = ("batch_size=2", "dataset.test=null", "launch=cpu")
    cli("train", *keys, *small, f"+callbacks.mine._target_={node(Switches)['_target_']}")
    assert not torch.backends.cuda.matmul.allow_tf32 and not torch.backends.cudnn.benchmark
