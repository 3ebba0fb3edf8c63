"""Makes gloo refuse what NCCL would hang or crash on."""

import functools
import os

import torch
from torch import distributed as dist
from torch.utils._pytree import tree_leaves

# With it, torch checks before each collective that all ranks call the same one, with equal shapes.
VARIABLES = {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}
NAMES = [
    "broadcast",
    "all_reduce",
    "all_gather",
    "all_gather_into_tensor",
    "all_to_all_single",
]


def enforce():
    assert os.environ.items() >= VARIABLES.items()
    for name in NAMES:
        setattr(dist, name, functools.partial(_checked, getattr(dist, name)))


def _checked(collective, *arguments, **options):
    for each in tree_leaves((arguments, options)):
        if torch.is_tensor(each) and not each.is_contiguous():
            raise ValueError(f"{collective.__name__}: tensors must be contiguous")
    return collective(*arguments, **options)
