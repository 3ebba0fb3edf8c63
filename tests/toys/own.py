"""For tests that bring their own model, task or dataset, and compare with plain PyTorch."""

import json
import os
import signal
import time

import torch
from torch import nn
from torch.nn import functional

from support.files import put


class Blobs:
    """Four features and three classes. The same records every time."""

    def __init__(self, size=32):
        self.x = torch.randn(size, 4, generator=torch.Generator().manual_seed(size)) + 1
        self.targets = self.x[:, :3].argmax(1).tolist()

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, record):
        return self.x[record], self.targets[record]


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


class Stoppable:
    """Cross-entropy. With TOY_STOP=N it gets a SIGTERM in its Nth training pass."""

    calls = 0

    def logits(self, model, inputs):
        return model(inputs)

    def loss(self, model, batch):
        self.calls += torch.is_grad_enabled()
        if torch.is_grad_enabled() and os.environ.get("TOY_STOP") == str(self.calls):
            os.kill(os.getpid(), signal.SIGTERM)
        logits = self.logits(model, batch[0])
        return functional.cross_entropy(logits, batch[1], reduction="sum"), len(batch[1])


class StopAt:
    """A callback: a SIGTERM at one step, in a folder whose name starts with `broken`."""

    def __init__(self, step):
        self.step = step

    def after_step(self, context):
        if context.step <= self.step and context.folder.name.startswith("broken"):
            time.sleep(0.11 * (context.world_size > 1))  # so that the ranks vote at every step
            if context.step == self.step:
                os.kill(os.getpid(), signal.SIGTERM)


class Events:
    """A callback that calls what a test has put into `at`, by step."""

    at, step = {}, 0

    def after_step(self, context):
        Events.step = context.step
        self.at.get(context.step, lambda: None)()


def node(target, **arguments):
    name = target if isinstance(target, str) else f"{target.__module__}.{target.__qualname__}"
    return {"_target_": name.removeprefix("tests."), **arguments}


def own(model=mlp, task=Stoppable, data=Blobs, optimizer=None, name="own", top=None, **dataset):
    """Overrides for 8 steps of 8 records in the dataset's order, validated on 11 every 4.

    `top` holds more keys of the config.
    """
    groups = {
        "model": model if isinstance(model, dict) else node(model),
        "task": node(task),
        "dataset": {"train": node(data, size=32), "val": node(data, size=11), **dataset},
        "optimizer": optimizer or node("torch.optim.SGD", lr=0.1, momentum=0.9),
    }
    for group, content in groups.items():
        put(f"own/{group}/{name}.yaml", json.dumps(content))
    if top is not None:
        put(f"own/experiment/{name}.yaml", "# @package _global_\n" + json.dumps(top))
        groups["experiment"] = top
    fixed = "batch_size=8 schedule.length=2epochs sampler=sequential lr=constant launch=cpu"
    return [
        "--config-dir=own",
        *(f"{g}={name}" for g in groups),
        *fixed.split(),
        "loader.workers=0",
    ]


def batches(dataset, steps=8, size=8):
    for step in range(steps):
        records = [(size * step + n) % len(dataset) for n in range(size)]
        yield torch.utils.data.default_collate([dataset[n] for n in records])


def whole(dataset):
    return next(batches(dataset, 1, len(dataset)))
