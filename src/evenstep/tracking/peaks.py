"""What a GPU can compute at most, of which `perf/mfu` is the share that a run uses."""

import re

import torch

from evenstep.distributed.ranks import Ranks

# Dense teraFLOPs a second in half precision, by the makers' data sheets. The first match counts.
_PEAKS = {
    "B200": 2250,
    "H200 NVL": 835,
    "G?H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "A10": 125,
    "A40": 150,
    "RTX A6000": 155,
    "RTX 4090$": 165,
    "RTX 3090$": 71,
    "V100-SXM2": 125,
    "V100-PCIE": 112,
    "T4": 65,
    "MI300X": 1307,
}


def peak_of(name: str) -> float | None:
    """FLOPs a second, by a device's name. None for one that is not known, or is a part of one."""
    known = (peak * 1e12 for kind, peak in _PEAKS.items() if re.search(rf"\b{kind}\b", name))
    return None if "MIG" in name else next(known, None)


def peak_flops(ranks: Ranks) -> float | None:
    """Of all ranks together, taking their GPUs for the same kind."""
    if ranks.device.type != "cuda" or ranks.local_size > torch.cuda.device_count():
        return None
    peak = peak_of(torch.cuda.get_device_name(ranks.device))
    return peak and peak * ranks.world_size
