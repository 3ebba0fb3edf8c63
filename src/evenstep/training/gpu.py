"""What makes a model and its optimizer fast on GPUs."""

from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from evenstep.errors import UserError

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def with_channels_last(model: nn.Module) -> nn.Module:
    """A convolution's output takes its weight's layout, so the inputs need no change."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d) and not is_lazy(module.weight):
            module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model


def with_sync_batchnorm(model: nn.Module) -> nn.Module:
    for name, module in model.named_modules():
        if isinstance(module, BATCH_NORMS) and type(module).forward is not nn.BatchNorm2d.forward:
            raise UserError(
                f"sync_batchnorm=true would drop what {name}, a {type(module).__name__}, does "
                "besides normalizing.\nConvert the model in its _target_, as with timm's "
                "convert_sync_batchnorm, and leave sync_batchnorm off."
            )
    return nn.SyncBatchNorm.convert_sync_batchnorm(model)


def fused_options(
    kind: Any, node: dict[str, Any], groups: list[dict[str, Any]], is_sparse: bool
) -> dict[str, bool]:
    """torch's own optimizers are fused on CUDA, unless the config has `fused` or `foreach`."""
    parameters = [each for group in groups for each in group["params"]]
    fits = parameters and all(each.is_cuda and each.is_floating_point() for each in parameters)
    is_free = not (is_sparse or node.get("dampening") or {"fused", "foreach"} & node.keys())
    is_known = kind in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
    return {"fused": True} if fits and is_free and is_known else {}


def prepare_fused(optimizer: torch.optim.Optimizer) -> None:
    """If fp16's scaler skips fused SGD's first step, its momentum would stay uninitialized."""
    for group in optimizer.param_groups:
        if group.get("momentum") and group.get("fused") and type(optimizer) is torch.optim.SGD:
            for each in group["params"]:
                if "momentum_buffer" not in optimizer.state[each]:
                    optimizer.state[each]["momentum_buffer"] = torch.zeros_like(each)
