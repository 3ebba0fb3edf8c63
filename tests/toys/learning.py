import json
import os
import signal
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from evenstep_lab.tasks import Classification


class Net(nn.Module):
    def __init__(self, num_classes: int = 4, noisy: bool = False, spare: bool = False):
        super().__init__()
        middle = [nn.BatchNorm1d(8), nn.Dropout(0.3)] if noisy else []
        self.body = nn.Sequential(nn.Linear(3, 8), *middle, nn.Tanh())
        self.head = nn.Linear(8, num_classes)
        self.spare = nn.Linear(2, 2) if spare else None

    def forward(self, inputs):
        return self.head(self.body(inputs[:, 1:]))


def linear_on_images(noisy):
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))


class Watched(Classification):
    """Writes down what it trains on. A variable makes trouble, so that the config stays alike.

    TOY_TROUBLE is `what call rank`: at this rank's so-manieth micro-batch, once, that happens.
    With TOY_OTHERS, the other rank then waits for good.
    """

    has_started = False

    def __init__(self, seen=None, pause=0.0):
        super().__init__()
        self.seen, self.pause, self.calls = seen, pause, 0

    def on_start(self, context):
        self.has_started = True

    def loss(self, model, batch):
        if not torch.is_grad_enabled():  # a trial before training
            return super().loss(model, batch)
        self.calls += 1
        rank = os.environ.get("RANK", "0")
        if self.seen:
            with Path(f"{self.seen}.{rank}").open("a") as file:
                print(json.dumps(batch[0].flatten(1)[:, :2].tolist()), file=file)
        what, *when = os.environ.get("TOY_TROUBLE", "none").split()
        is_due = when[:1] == [str(self.calls)]
        if (
            is_due
            and when[1:] != [rank]
            and os.getenv("TOY_OTHERS")
            and not Path("waited").exists()
        ):
            Path("waited").touch()
            time.sleep(1000)  # as under NCCL, where a rank does not notice that its peer has died
        if is_due and when[1:] == [rank] and not int(os.getenv("TORCHELASTIC_RESTART_COUNT", "0")):
            while os.getenv("TOY_OTHERS") and not Path("waited").exists():
                time.sleep(0.05)
            if what == "raise":
                raise ZeroDivisionError("the toy's own error")
            os.kill(os.getpid(), getattr(signal, what))
        time.sleep(self.pause)
        return super().loss(model, batch)

    def evaluate(self, model, batch):
        if self.has_started and os.environ.get("TOY_TROUBLE") == f"validation {self.calls}":
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.6)
        if self.has_started and os.environ.get("TOY_TROUBLE") == f"stuck {os.getenv('RANK')}":
            time.sleep(1000)
        return super().evaluate(model, batch)


class PerToken:
    def loss(self, model, batch):
        assert batch["names"][0].startswith("s")
        inputs, targets = batch["tokens"][:, :-1], batch["tokens"][:, 1:]
        loss = functional.cross_entropy(model(inputs).mT, targets, ignore_index=0, reduction="sum")
        return loss, torch.count_nonzero(targets)
