"""A user's file that a test edits between runs."""

import importlib
import sys
from pathlib import Path

from toys.own import node, own

MINE = """
import torch
from torch import nn

class Rows:
    def __init__(self, size):
        self.x = torch.randn(10 * size, 4, generator=torch.Generator().manual_seed(size))
    def __len__(self):
        return len(self.x)
    def __getitem__(self, record):
        return self.x[record], int(self.x[record, 0] > 0)

class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs):
        return inputs / 2
    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2

class Scale(nn.Module):
    def forward(self, inputs):
        return Halved.apply(inputs)

def net():
    deep = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 8), Scale())
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), deep, nn.Linear(8, 3))
    nn.init.normal_(deep[2].weight, std=0.3)
    return model

class Noisy(__import__("evenstep.augment").augment.Augment):
    def batch(self, batch, place):
        return batch[0] + 0.1, batch[1]

def curve(warmup):
    return lambda step: 1.0
"""


def write(*edits, text=MINE):
    """Writes `mine.py` with these (old, new) texts, and lets this process import it anew."""
    for old, new in edits:
        assert text.count(old) == 1
        text = text.replace(old, new)
    Path("mine.py").write_text(text)
    forget()


def forget():
    sys.modules.pop("mine", None)
    importlib.invalidate_caches()


def mine():
    """Overrides for 40 steps, in one pass over the records in their order."""
    top = {"augment": node("mine.Noisy")}
    return [
        *own(node("mine.net"), data="mine.Rows", top=top),
        *("schedule.length=40batches", "lr._target_=mine.curve"),
    ]
