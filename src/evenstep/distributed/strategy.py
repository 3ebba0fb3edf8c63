"""How the ranks share one model. This is the strategy of a single rank, and the base of the rest.

Every strategy gives the same gradient, however a step's batch was cut. The goal is the gradient of
L / W, where L is the loss summed over the whole step and W its summed weight. Each backward pass is
of one micro-batch's summed loss times R / B, for B records in the step. Gradients add up over a
rank's micro-batches, and the reducer then adds the ranks' and divides by R, its `divisor`. That
leaves the gradient of L / B, whatever the cut. Usually W is B, and nothing is left to do. If the
task weighs in something else, such as tokens, W is known only after the last forward pass, so the
step then multiplies by B / W. Scaling by 1 / B first keeps fp16 gradients in range.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import nn

from evenstep.distributed.ranks import Ranks
from evenstep.modules.blocks import Blocks
from evenstep.modules.roots import Roots

T = TypeVar("T")
Number = torch.Tensor | float
NO_CONTEXT = nullcontext()


class Strategy:
    is_sharded = False
    # Whether a pass runs collectives, so that every rank must take as many, with records or not.
    passes_are_collective = False
    # Whether the optimizer's own random draws are keyed on the step.
    seeds_the_optimizer = False
    is_exact_fsdp = False  # on one rank too, which then rounds as several do
    # A second model, for the EMA, where the first cannot be copied once it is placed.
    ema_model: nn.Module | None = None

    def __init__(self, ranks: Ranks) -> None:
        """It runs no collective, so that a plan can make one."""
        self.ranks = ranks

    def place(self, roots: Roots, blocks: Blocks) -> None:
        """Moves the modules to the device, and may replace their parameters. A collective."""
        for root in roots.values():
            root.to(self.ranks.device)

    def reducer(self, module: nn.Module) -> "Reducer":
        """For those parameters of `module` that require a gradient now. A collective."""
        return Reducer(module.forward, self.ranks)

    def syncing(self, is_padding: bool) -> AbstractContextManager[None]:
        """Around a forward pass of training and its backward pass. Padding counts for nothing."""
        return NO_CONTEXT

    def in_lockstep(self, phase: object, function: Callable[[], T]) -> T:
        """Calls the task's code for a micro-batch. It fails if the ranks' collectives differ."""
        return function()

    def on_whole_batch(self) -> AbstractContextManager[None]:
        """Around `batch_loss`, which each rank runs by itself on the rows of all."""
        return NO_CONTEXT

    def writers(self) -> Ranks:
        """The ranks that write a checkpoint together. A collective."""
        return Ranks(rank=self.ranks.rank)

    def unsharded(self) -> AbstractContextManager[None]:
        """Inside, the model can be called outside a step. Every rank must enter it."""
        return NO_CONTEXT

    def independently(self) -> AbstractContextManager[None]:
        """Around user code outside a step, in which each rank may call the model as it likes."""
        return NO_CONTEXT


class Reducer:
    """Adds up the gradients, the losses and the weights of one step's micro-batches."""

    divisor = 1

    def __init__(self, forward: Callable[..., Any], ranks: Ranks) -> None:
        """`forward` calls the function that it is given, as a pass whose gradient counts."""
        self.forward, self.ranks = forward, ranks
        self.loss: Any = None
        self.weight: Any = None

    def without_backward(self, function: Callable[[], T]) -> T:
        """Calls a function that uses the modules, and leaves no gradient in them."""
        return function()

    def start(self, counts: Sequence[int]) -> int:
        """From each rank's number of micro-batches: the fewest passes that this one must take."""
        self.loss = self.weight = None
        return counts[self.ranks.rank] or 1

    def accumulating(self, is_last: bool) -> AbstractContextManager[object]:
        """Around a forward and a backward pass."""
        return NO_CONTEXT

    def add_loss(self, loss: torch.Tensor, weight: Number, is_last: bool) -> None:
        """Between the two."""
        self.loss = loss if self.loss is None else self.loss + loss
        self.weight = weight if self.weight is None else self.weight + weight

    def finish(self) -> tuple[Number, Number]:
        """Leaves the gradients of all ranks in `.grad`, and returns their loss and weight."""
        return self.loss, self.weight
