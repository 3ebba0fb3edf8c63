"""The gradient's norm, and clipping by it. Unlike torch's functions, these take sparse ones."""

import torch
from torch import nn

from evenstep.dtensors import is_dtensor, whole


def gradient_norm(parameters: list[nn.Parameter], as_if_whole: bool = False) -> torch.Tensor:
    """With `as_if_whole`, it rounds alike however the gradients are sharded and grouped."""
    gradients = [each.grad for each in parameters if each.grad is not None]
    dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    if as_if_whole and dense:
        norms = [torch._foreach_norm([whole(gradient)])[0] for gradient in dense]
        return torch.linalg.vector_norm(torch.stack(norms).sort().values)
    if not (sharded := list(filter(is_dtensor, dense))):
        return nn.utils.get_total_norm(dense)
    norm = whole(nn.utils.get_total_norm(sharded))
    scalars = [gradient for gradient in dense if not is_dtensor(gradient)]
    return norm.hypot(nn.utils.get_total_norm(scalars)) if scalars else norm


def clip(parameters: list[nn.Parameter], max_norm: float, norm: torch.Tensor) -> None:
    dense: dict[bool, list[nn.Parameter]] = {False: [], True: []}  # by whether they are sharded
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
            parameter.grad.values().mul_((max_norm / (norm + 1e-6)).clamp(max=1))
        else:
            dense[is_dtensor(parameter)].append(parameter)
    for alike in filter(None, dense.values()):
        nn.utils.clip_grads_with_norm_(alike, max_norm, norm)
