"""Holds runs on gloo to the rules that NCCL would hang or crash on."""

import functools
import json
from collections import defaultdict
from pathlib import Path

import torch
from torch import distributed as dist
from torch.utils._pytree import tree_leaves

from evenstep.distributed.ranks import HOST_TIMEOUT

TIMEOUT = 240  # as launch.collective_timeout, which must reach FSDP's groups too
# torch's flight recorder then notes every collective, those of DDP and FSDP too.
VARIABLES = {"TORCH_FR_BUFFER_SIZE": "500000"}
_UNEVEN = ["gloo:all_to_all", "gloo:scatter"]  # whose inputs may differ between the ranks
_NAMES = ["broadcast", "all_reduce", "all_gather", "all_to_all_single"]
_NAMES += ["all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"]


def refuse_strided_tensors():
    for name in _NAMES:
        setattr(dist, name, functools.partial(_checked, getattr(dist, name)))


def _checked(collective, *arguments, **options):
    for each in tree_leaves((arguments, options)):
        if torch.is_tensor(each) and not each.is_contiguous():
            raise ValueError(f"{collective.__name__}: tensors must be contiguous")
    return collective(*arguments, **options)


def write_collectives():
    by_group = defaultdict(list)
    for entry in json.loads(torch._C._distributed_c10d._dump_fr_trace_json())["entries"]:
        assert entry["timeout_ms"] / 1000 in (TIMEOUT, HOST_TIMEOUT.total_seconds()), entry
        if not entry["is_p2p"]:
            name = entry["profiling_name"]
            inputs = None if name in _UNEVEN else [entry["input_sizes"], entry["input_dtypes"]]
            by_group[entry["process_group"][0]].append([name, inputs])
    Path(f"collectives.{dist.get_rank()}").write_text(json.dumps(by_group))


def assert_same_collectives(nproc):
    """In each group, every rank has called the same ones, in one order, with equal shapes."""
    first = {}
    for rank in range(nproc):
        for group, calls in json.loads(Path(f"collectives.{rank}").read_text()).items():
            for ours, theirs in zip(calls, first.setdefault(group, calls), strict=True):
                assert ours == theirs, f"rank {rank} calls {ours} where another calls {theirs}"
    assert first
