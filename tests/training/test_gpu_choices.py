"""Branches for CUDA alone. Each has a test of its choice, and one of its consequence on a CPU."""

from contextlib import suppress

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional

from evenstep.distributed import exact
from evenstep.training.gpu import kernel_options
from evenstep.training.recompute import recompute
from evenstep.training.step_config import StepConfig
from support.runs import checkpoint, weights
from toys.own import own

optim = torch.optim


def on_a_gpu():
    with FakeTensorMode():
        return [torch.ones(2, device="cuda")]


@pytest.mark.parametrize(
    ("kind", "keys", "chosen"),
    [
        (optim.SGD, {}, {"fused": True}),
        (optim.AdamW, {}, {"fused": True}),
        (optim.SGD, {"dampening": 0.1}, {}),
        (optim.AdamW, {"foreach": True}, {}),
        (optim.RMSprop, {}, {}),
    ],
)
def test_which_optimizers_are_fused_on_a_gpu(kind, keys, chosen):
    assert kernel_options(kind, keys, on_a_gpu(), is_sparse=False) == chosen
    assert kernel_options(kind, keys, [torch.ones(2)], is_sparse=False) == {}


def test_a_fused_run_learns_the_same_and_goes_on_unfused(cli, interrupted):
    cli("train", *own(), "hydra.run.dir=plain")
    interrupted(3, "train", *own(), "+optimizer.fused=true", "hydra.run.dir=run")
    cli("train", *own(), "hydra.run.dir=run")
    torch.testing.assert_close(weights("run"), weights("plain"))
    assert not checkpoint("run")["optimizer"]["param_groups"][0]["fused"]


def test_fused_sgd_is_refused_for_sharded_weights(refused):
    keys = ("parallel=fsdp", "launch.nproc=2", "+optimizer.fused=true")
    assert "no fused SGD" in refused("plan", *own(), *keys)


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_cuda_graphs_are_off_under_accumulation(mode):
    def options(micro_batch_size):
        chosen = StepConfig(compile_mode=mode, micro_batch_size=micro_batch_size).safe_compile_mode
        return dict(torch._inductor.list_mode_options(chosen))

    with_graphs = options(None)
    assert with_graphs.pop("triton.cudagraphs") and options(4) == with_graphs


def test_a_block_that_is_called_by_keyword_shows_torch_its_device():
    """torch saves the generators of the devices of those tensors that it keeps for the replay."""
    recompute(block := nn.Linear(2, 2), torch.device("meta"))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        with suppress(RuntimeError):  # meta has no generator
            block(input=torch.ones(1, 2))
    assert "meta" in {each.device.type for each in kept}


def test_exact_stops_if_torch_has_worked_around_a_lack_of_memory(refused, monkeypatch):
    counts = iter([0, 0, 0, 1])
    monkeypatch.setattr(exact, "failed_allocations", lambda _device: next(counts))
    assert "ran out of memory" in refused("train", *own(), "exact=true", "micro_batch_size=4")


def lazy_norms():
    return nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())


def test_the_segmentation_loss_asks_for_no_sum_over_pixels_which_a_gpu_cannot_repeat():
    from evenstep_lab.segmentation import Segmentation

    logits, masks = torch.randn(2, 3, 4, 4, requires_grad=True), torch.randint(3, (2, 4, 4))
    loss, _ = Segmentation().loss(nn.Identity(), (logits, masks))
    assert loss.grad_fn.next_functions[0][0]._saved_reduction == 0
    torch.testing.assert_close(loss, functional.cross_entropy(logits, masks, reduction="sum"))
