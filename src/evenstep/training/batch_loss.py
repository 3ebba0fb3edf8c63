"""A loss over the whole batch, in the memory of one micro-batch, as GradCache computes it.

1. Each rank encodes its micro-batches without a graph, and all ranks gather the rows.
2. Each computes the loss of all rows, and its gradient with respect to them.
3. The step's usual passes encode each micro-batch again, and pass its rows' gradient backward.

By the chain rule those gradients add up to the loss's. The loss itself, and the gradient of any
parameter that `batch_loss` uses, are the same on all ranks, so only the step's first micro-batch
carries them. If no rank has more than one micro-batch, 1 and 2 happen within its pass.
"""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import distributed as dist

from evenstep.distributed.strategy import Number, Strategy
from evenstep.errors import SharedError
from evenstep.interfaces import class_name
from evenstep.loaders.base import Loaded
from evenstep.training.task import Rows, Sums, TaskForward, encoded_rows, summed_loss


class BatchLoss:
    """Of one backward pass over a step's `records`.

    `seed` keys the generators for `batch_loss`. Its gradient is taken times `scale`, if given,
    which keeps fp16 in range.
    """

    def __init__(
        self,
        forward: TaskForward,
        strategy: Strategy,
        records: int,
        seed: Callable[[], None],
        scale: torch.Tensor | None,
    ) -> None:
        self.forward, self.strategy, self.ranks = forward, strategy, strategy.ranks
        self.records, self.seed, self.scale = records, seed, scale
        self._rows: Rows = {}  # of the whole batch, with zeros for those of other ranks
        self._layouts: set[str] = set()
        self._of_rows: Rows | None = None

    def keep_rows(self, loaded: Loaded, is_padding: bool) -> None:
        """1, for one micro-batch. Padding only shows a rank with no records what to expect."""
        self._keep(self._encode(loaded), loaded, is_padding)

    def differentiate(self) -> None:
        """The end of 1, and 2."""
        leaves = {k: v.requires_grad_(v.is_floating_point()) for k, v in self._gathered().items()}
        floats = {name: rows for name, rows in leaves.items() if rows.requires_grad}
        parameters = [each for each in self.forward.parameters() if each.requires_grad]
        task: Any = self.forward.interface
        self.seed()
        with self.strategy.on_whole_batch():
            copies = {name: rows.clone() for name, rows in leaves.items()}  # it may edit them
            loss, self._weight, self._sums = summed_loss(
                task, task.batch_loss, self.forward.model, copies
            )
        self._loss = loss.detach()
        with torch.autocast("cuda" if loss.is_cuda else "cpu", enabled=False):
            scaled = loss if self.scale is None else loss.float() * self.scale
            found = torch.autograd.grad(scaled, [*floats.values(), *parameters], allow_unused=True)
        gradients = [
            g if g is None or self.scale is None else g.float() / self.scale for g in found
        ]
        self._of_rows = {k: g for k, g in zip(floats, gradients, strict=False) if g is not None}
        pairs = zip(parameters, gradients[len(floats) :], strict=True)
        self._of_parameters = [(each, gradient) for each, gradient in pairs if gradient is not None]

    def loss(self, loaded: Loaded, is_padding: bool) -> tuple[torch.Tensor, Number, Sums]:
        """3: a stand-in for the micro-batch's loss, whose gradient is its part of the whole's."""
        rows = self._encode(loaded)
        if self._of_rows is None:
            self._keep(rows, loaded, is_padding)
            self.differentiate()
        assert self._of_rows is not None
        span = _span(loaded)
        pairs: list[tuple[torch.Tensor, torch.Tensor]] = [
            (rows[name], torch.zeros_like(rows[name]) if is_padding else gradient[span])
            for name, gradient in self._of_rows.items()
        ]
        is_first = span.start == 0 and not is_padding
        # DDP waits for a gradient of every parameter, so the other micro-batches give zeros.
        pairs += [(each, g if is_first else torch.zeros_like(g)) for each, g in self._of_parameters]
        value = self._loss if is_first else torch.zeros_like(self._loss)
        loss = _WithGradients.apply(value, [g for _, g in pairs], *(tensor for tensor, _ in pairs))
        return (loss, self._weight, self._sums) if is_first else (loss, 0, {})

    def _encode(self, loaded: Loaded) -> Rows:
        task, model, size = self.forward.interface, self.forward.model, len(loaded[0].positions)
        encode = partial(encoded_rows, task, model, loaded[1], size)
        return self.strategy.in_lockstep("encode", encode)

    def _keep(self, rows: Rows, loaded: Loaded, is_padding: bool) -> None:
        self._layouts.add(str([(name, v.shape[1:], v.dtype) for name, v in rows.items()]))
        if not self._rows:
            device = self.ranks.device
            self._rows = {
                k: v.new_zeros(self.records, *v.shape[1:], device=device) for k, v in rows.items()
            }
        if len(self._layouts) == 1 and not is_padding:
            for name, whole in self._rows.items():
                whole[_span(loaded)] = rows[name].detach()

    def _gathered(self) -> Rows:
        layout = zlib.crc32(min(self._layouts).encode())
        is_own_alike = len(self._layouts) == 1
        if (
            not self.ranks.agree(layout if is_own_alike else -1 - self.ranks.rank)
            or not is_own_alike
        ):
            raise SharedError(
                f"{class_name(self.forward.interface)}.encode returns other names, types or shapes "
                "of rows for some micro-batches than for others.\nPool them, or pad them alike."
            )
        rows, self._rows = self._rows, {}
        for whole in rows.values() if self.ranks.world_size > 1 else ():
            # Each byte is zero on all ranks but one, so the sum is exact, for any type and share.
            dist.all_reduce(whole.view(-1).view(torch.uint8))
        return rows


def _span(loaded: Loaded) -> slice:
    positions, start = loaded[0].positions, loaded[0].batch_start
    return slice(positions.start - start, positions.stop - start)


class _WithGradients(torch.autograd.Function):
    """A value whose gradients with respect to some tensors are given."""

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, gradients: list[torch.Tensor], *_: Any) -> Any:
        ctx.gradients = gradients
        return value.to(torch.promote_types(value.dtype, torch.float32), copy=True)

    @staticmethod
    def backward(ctx: Any, factor: torch.Tensor) -> Any:  # type: ignore[override]
        return None, None, *(gradient * factor for gradient in ctx.gradients)
