"""The hash by which two runs' weights are compared."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch


def tensor_hash(tensor: torch.Tensor) -> str:
    """The first 16 digits of a SHA-256 over its dtype, shape and bytes."""
    digest = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
    dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    digest.update(dense.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def weights_hash(weights: Mapping[str, Any], left_out: Mapping[str, str]) -> str:
    """The same over a line for each tensor: its name and its hash. Some hashes are given."""
    own = {name: tensor_hash(each) for name, each in weights.items() if torch.is_tensor(each)}
    lines = (f"{name} {digest}\n" for name, digest in sorted({**own, **left_out}.items()))
    return hashlib.sha256("".join(lines).encode()).hexdigest()[:16]
