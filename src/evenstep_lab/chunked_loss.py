"""A linear head and its cross-entropy, a chunk of tokens at a time, so that few logits are held.

torch's `linear_cross_entropy` does the same, but ignores autocast, and sums in half precision if it
is given that.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

_LOGITS_IN_A_CHUNK = 2**24


def chunk_size(head: nn.Linear) -> int:
    """In tokens. Fewer than the head's width would spend their time on moving its gradient."""
    return max(_LOGITS_IN_A_CHUNK // head.out_features, head.in_features)


def token_losses(hidden: Tensor, head: nn.Linear, targets: Tensor) -> Tensor:
    """Each token's loss. The backward pass computes each chunk's logits again."""
    chunks = zip(hidden.split(chunk_size(head)), targets.split(chunk_size(head)), strict=True)
    return torch.cat(
        [
            checkpoint(_losses, part, head.weight, head.bias, own, use_reentrant=False)
            for part, own in chunks
        ]
    )


def summed_loss(hidden: Tensor, head: nn.Linear, targets: Tensor) -> Tensor:
    """Their sum, for which no logit is computed twice."""
    if not torch.is_grad_enabled():
        return token_losses(hidden, head, targets).sum()
    return _SummedLoss.apply(hidden, head.weight, head.bias, targets, chunk_size(head))


def _losses(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    logits = functional.linear(hidden, weight, bias).float()
    return functional.cross_entropy(logits, targets, reduction="none")


class _SummedLoss(torch.autograd.Function):
    """A sum's gradient is known up to one factor, so it is taken while the logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, size: int
    ) -> Tensor:
        inputs = zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        gradients: list[Any] = [
            torch.zeros_like(tensor, dtype=torch.float32)
            if tensor is not None and is_needed
            else None
            for tensor, is_needed in inputs
        ]
        of_hidden, of_weight, of_bias = gradients
        if torch.is_autocast_enabled(device := hidden.device.type):  # once, and not for each chunk
            hidden, weight = (
                each.to(torch.get_autocast_dtype(device)) for each in (hidden, weight)
            )
        loss = hidden.new_zeros((), dtype=torch.float32)
        for start in range(0, len(hidden), size):
            part, own = hidden[start : start + size], targets[start : start + size, None]
            scores = functional.linear(part, weight, bias).log_softmax(1, dtype=torch.float32)
            loss -= scores.gather(1, own).sum()
            # The logits' gradient: their softmax, less 1 at the target.
            scores.exp_().scatter_add_(1, own, scores.new_full(own.shape, -1))
            if of_bias is not None:
                of_bias += scores.sum(0)
            scores = scores.to(weight.dtype)
            if of_hidden is not None:
                of_hidden[start : start + size] = scores @ weight
            if of_weight is not None and weight.dtype == torch.float32:
                of_weight.addmm_(scores.T, part)
            elif of_weight is not None:
                of_weight += scores.T @ part
            del scores  # before the next are made
        ctx.save_for_backward(*gradients)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if each is None else each * factor for each in ctx.saved_tensors), None, None
