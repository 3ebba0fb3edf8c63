"""The data, the callbacks and the loop by hand that `gpu_check.py` uses."""

import ctypes
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy

from evenstep.sources import ArrayDataset
from evenstep.training import Context

from evenstep_lab.datasets import fashion_sample
from evenstep_lab.tasks import Classification


def write_photos(root: Path) -> None:
    sample = fashion_sample("test")
    for number in np.flatnonzero(np.isin(sample.targets, [1, 7, 8])):
        (folder := root / str(sample.targets[number])).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(sample.x[number, 0]).resize((64, 56)).convert("RGB")
        image.save(folder / f"{number}.jpg")


def noise(split: str, side: int) -> ArrayDataset:
    draws = np.random.default_rng(0)
    return ArrayDataset(
        draws.integers(0, 256, (1024, 3, side, side), np.uint8), np.arange(1024) % 1000
    )


class StopOnce:
    def after_step(self, context: Context) -> None:
        if context.step == context.plan.total_steps // 2 - 1 and context.folder.name == "broken":
            os.kill(os.getpid(), signal.SIGTERM)


class KillOnce:
    def after_step(self, context: Context) -> None:
        is_due = context.step == context.plan.total_steps // 2 + 1
        if is_due and context.rank == context.world_size - 1 and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)


class Stuck:
    def before_step(self, context: Context) -> None:
        if context.step == 3 and context.rank == 1:
            time.sleep(3600)


class OwnGpuOnly:
    """Asks CUDA's driver whether this rank has opened a context on GPU 0."""

    def on_end(self, context: Context) -> None:
        flags, is_open = ctypes.c_uint(), ctypes.c_int()
        driver = ctypes.CDLL("libcuda.so.1")
        assert not driver.cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(is_open))
        assert bool(is_open.value) == (context.rank == 0), f"rank {context.rank} is on GPU 0"


class Greedy(Classification):
    """Runs out of memory and goes on, as torch does when it tries cuDNN's kernels."""

    def loss(self, model: nn.Module, batch: Any) -> Any:
        with suppress(torch.OutOfMemoryError):
            torch.empty(2**42, device=batch[0].device)
        return super().loss(model, batch)


class Noisy(nn.Sequential):
    pass


class ByKeyword(nn.Module):
    def __init__(self, **_keys: Any) -> None:
        super().__init__()
        self.block, self.head = (
            Noisy(nn.Linear(784, 32), nn.Dropout(), nn.ReLU()),
            nn.Linear(32, 10),
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.block(input=images.flatten(1)))


class NoWaiting:
    """Makes any wait for the GPU an error, in all but the first steps and the last."""

    def before_step(self, context: Context) -> None:
        torch.cuda.set_sync_debug_mode(
            "error" if 3 < context.step < context.plan.total_steps else 0
        )


def by_hand(name: str, side: int, batch_size: int, steps: int) -> float:
    """Images a second after the first fifth: bf16, channels_last, fused SGD, data on the device."""
    from torchvision.models import get_model

    on_gpu = torch.cuda.is_available()
    device, data = "cuda" if on_gpu else "cpu", noise("train", side)
    images, labels = (torch.from_numpy(each).to(device) for each in (data.x, data.targets))
    model = get_model(name).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9, 0, 5e-4, True, fused=True)
    mean, std = (torch.full((3, 1, 1), value, device=device) for value in (114.0, 57.0))
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for step in range(steps):
            if step == steps // 5:
                torch.get_device_module(device).synchronize()
                start = time.perf_counter()
            records = torch.randint(len(images), (batch_size,), device=device)
            inputs = (images[records].contiguous(memory_format=torch.channels_last) - mean).div_(
                std
            )
            with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
                loss = cross_entropy(model(inputs), labels[records])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.get_device_module(device).synchronize()
    return (steps - steps // 5) * batch_size / (time.perf_counter() - start)
