"""What makes a model and its optimizer fast on GPUs."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from evenstep.dtensors import is_dtensor

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_FUSED = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


def with_channels_last(model: nn.Module) -> nn.Module:
    """A convolution's output takes its weight's layout, so the inputs need no change."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d) and not is_lazy(module.weight):
            module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model


def kernel_options(
    kind: Any, node: dict[str, Any], parameters: list[nn.Parameter], is_sparse: bool
) -> dict[str, bool]:
    """`fused` or `foreach` for one of torch's optimizers, unless the config has either."""
    is_torchs = getattr(kind, "__module__", "").startswith("torch.optim")
    if not (parameters and is_torchs) or is_sparse or {"fused", "foreach"} & node.keys():
        return {}
    is_real = all(each.is_floating_point() for each in parameters)
    can_fuse = is_real and kind in _FUSED and not node.get("dampening")
    if not any(map(is_dtensor, parameters)):
        return {"fused": True} if can_fuse and all(each.is_cuda for each in parameters) else {}
    # Few of these kernels take sharded weights. torch's own choice follows the device, so it is
    # made here, alike for a CPU and a GPU.
    if kind is torch.optim.SGD:
        return {"foreach": True}
    if can_fuse:
        return {"fused": True}
    return {"foreach": False} if "foreach" in inspect.signature(kind).parameters else {}


def prepare_fused(optimizer: torch.optim.Optimizer) -> None:
    """If fp16's scaler skips fused SGD's first step, its momentum would stay uninitialized."""
    for group in optimizer.param_groups:
        if group.get("momentum") and group.get("fused") and type(optimizer) is torch.optim.SGD:
            for each in group["params"]:
                if "momentum_buffer" not in optimizer.state[each]:
                    optimizer.state[each]["momentum_buffer"] = torch.zeros_like(each)
