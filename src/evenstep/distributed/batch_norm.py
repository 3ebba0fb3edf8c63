"""BatchNorm whose statistics are those of all ranks' records, on any device.

The layers keep their classes and their own `forward`. Only its call of `F.batch_norm` is replaced,
so a subclass that adds an activation, as timm's does, still works.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import distributed as dist
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from evenstep.containers import tensors_in
from evenstep.distributed.ranks import Ranks, all_gather_into
from evenstep.distributed.turns import Turns


def batch_norms(module: nn.Module) -> dict[str, nn.Module]:
    """By what they have, since not all are subclasses. A SyncBatchNorm sees to itself."""
    return {
        name: layer
        for name, layer in module.named_modules()
        if hasattr(layer, "running_mean") and not isinstance(layer, _NOT_OURS)
    }


_NOT_OURS = (nn.SyncBatchNorm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)


class WholeBatchNorms:
    """Syncs the layers inside `syncing`, and nowhere else. Making it is a collective."""

    def __init__(self, layers: dict[str, nn.Module], ranks: Ranks, turns: Turns) -> None:
        # In a group of their own, the layers need no fixed order among DDP's all-reduces.
        self.group: Any = dist.new_group(timeout=ranks.timeout)
        self.turns, self.is_on, self.is_padding, self.calls = turns, False, False, 0
        self._forwards = {
            layer: self._synced_forward(name.removeprefix("model."), layer)
            for name, layer in layers.items()
        }

    @contextmanager
    def syncing(self, is_padding: bool) -> Iterator[None]:
        """Around a forward pass and its backward pass, which may recompute it."""
        self.is_on, self.is_padding, self.calls = True, is_padding, 0
        for layer, (synced, _) in self._forwards.items():
            vars(layer)["forward"] = synced
        try:
            yield
        finally:
            self.is_on = False
            for layer, (_, own) in self._forwards.items():
                del vars(layer)["forward"]
                vars(layer).update(own)

    def used_by(self, result: Any) -> int:
        """A hash of the calls that the backward pass of these tensors will repeat."""
        seen: set[Any] = {tensor.grad_fn for tensor in tensors_in(result)} - {None}
        nodes = list(seen)
        while nodes:
            for node, _ in nodes.pop().next_functions:
                if node is not None and node not in seen:
                    seen.add(node)
                    nodes.append(node)
        return hash(tuple(sorted(n.norm_call for n in seen if hasattr(n, "norm_call")))) % 2**31

    def _synced_forward(self, name: str, layer: nn.Module) -> tuple[MethodType, dict[str, Any]]:
        """And any `forward` that the layer has in place of its class's."""
        mode = _Syncing(self, name)
        own = {key: value for key, value in vars(layer).items() if key == "forward"}

        # A method, so that a copy of the model that is made meanwhile runs its own layer.
        @torch.compiler.disable
        def forward(module: nn.Module, *inputs: Any, **named: Any) -> Any:
            plain = (
                own["forward"] if own and module is layer else partial(type(module).forward, module)
            )
            with mode:
                return plain(*inputs, **named)

        return MethodType(forward, layer), own


class _Syncing(TorchFunctionMode):
    """Of one layer."""

    def __init__(self, norms: WholeBatchNorms, name: str) -> None:
        super().__init__()
        self.norms, self.nothing = norms, torch.empty(0)
        self.number = norms.turns.add_batch_norm(name, lambda: _gathered(self.nothing, norms.group))

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is functional.batch_norm and self.norms.is_on and kwargs["training"]:
            return self._normalize(*args, **kwargs)
        return function(*args, **(kwargs or {}))

    def _normalize(
        self,
        inputs: torch.Tensor,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> torch.Tensor:
        norms, size = self.norms, 2 * inputs.shape[1] + 1
        if len(self.nothing) != size:
            dtype = torch.promote_types(inputs.dtype, torch.float32)
            self.nothing = inputs.new_zeros(size, dtype=dtype)
        norms.turns.take(self.number)
        norms.calls += 1
        mean, var, count = _Moments.apply(inputs, self.nothing, norms)
        fixed_mean, fixed_var = mean.detach(), var.detach()
        if running_mean is not None and running_var is not None:
            rate = ((count > 1) * count.new_full((), momentum)).to(running_mean.dtype)
            unbiased = fixed_var * (count / (count - 1).clamp(min=1))
            running_mean.lerp_(fixed_mean.to(running_mean.dtype), rate)
            running_var.lerp_(unbiased.to(running_var.dtype), rate)
        # torch's fused kernel for given statistics takes them as constants. So their gradients go
        # through the scale and the shift, whose values stay those of the weight and the bias.
        inverse = (var + eps).rsqrt()
        gain = inverse if weight is None else inverse * weight
        shift = (fixed_mean - mean) * gain
        scale, shift = gain / inverse.detach(), shift if bias is None else shift + bias
        return functional.batch_norm(inputs, fixed_mean, fixed_var, scale, shift, eps=eps)


class _Moments(torch.autograd.Function):
    """Each channel's mean and variance over all ranks, and how many values they are of."""

    @staticmethod
    def forward(
        ctx: Any, inputs: torch.Tensor, nothing: torch.Tensor, norms: WholeBatchNorms
    ) -> Any:
        channels, own = inputs.shape[1], nothing
        ctx.group, ctx.norm_call = norms.group, norms.calls
        ctx.counts = inputs.numel() > 0 and not norms.is_padding
        if ctx.counts:
            # Running statistics in fp32, though thrown away, make it compute in that type.
            scratch = nothing[1:].clone().chunk(2)
            moments = torch.batch_norm_update_stats(inputs, scratch[0], scratch[1], 0.0)
            own = torch.cat([*moments, nothing.new_full((1,), inputs.numel() // channels)])
        means, variances, counts = _gathered(own, ctx.group).split([channels, channels, 1], 1)
        count = counts.sum().clamp(min=1)
        shares = counts / count
        mean = (shares * means).sum(0)
        var = (shares * (variances + (means - mean).square())).sum(0)
        ctx.save_for_backward(inputs, mean, count)
        ctx.mark_non_differentiable(count)
        return mean, var, count

    @staticmethod
    def backward(ctx: Any, of_mean: torch.Tensor, of_var: torch.Tensor, _: Any) -> Any:  # type: ignore[override]
        """(of_mean + 2 of_var (inputs - mean)) / count, in a form that a gradient penalty can
        differentiate again."""
        inputs, mean, count = ctx.saved_tensors
        totals = _AllReduce.apply(torch.stack([of_mean, 2 * of_var]), ctx.group)
        shift, scale = totals * (ctx.counts / count)
        shift = shift + scale * (mean.detach() - mean)
        half = torch.full_like(mean, 0.5)  # as the variance and as eps, it divides by 1
        return functional.batch_norm(inputs, mean.detach(), half, scale, shift, eps=0.5), None, None


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group, total = group, tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:  # type: ignore[override]
        return _AllReduce.apply(gradient, ctx.group), None


def _gathered(own: torch.Tensor, group: Any) -> torch.Tensor:
    rows = own.new_empty(dist.get_world_size(group), len(own))
    all_gather_into(rows.view(-1), own, group)
    return rows
