"""The gradient's norm, and clipping by it. Unlike torch's functions, these take sparse ones."""

import torch
from torch import nn

from evenstep.dtensors import whole


def gradient_norm(parameters: list[nn.Parameter]) -> torch.Tensor:
    gradients = [each.grad for each in parameters if each.grad is not None]
    dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    return whole(nn.utils.get_total_norm(dense))


def clip(parameters: list[nn.Parameter], max_norm: float, norm: torch.Tensor) -> None:
    dense = []
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
            parameter.grad.values().mul_((max_norm / (norm + 1e-6)).clamp(max=1))
        else:
            dense.append(parameter)
    nn.utils.clip_grads_with_norm_(dense, max_norm, norm)
