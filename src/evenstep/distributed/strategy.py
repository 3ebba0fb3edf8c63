"""How the ranks share one model. This is the strategy of a single rank, and the base of the rest.

Every strategy gives the same gradient, however a step's batch was cut. The goal is the gradient of
L / W, where L is the loss summed over the whole step and W its summed weight. Each backward pass is
of one micro-batch's summed loss times R / B, for B records in the step. Gradients add up over a
rank's micro-batches, and the reducer then adds the ranks' and divides by R, its `divisor`. That
leaves the gradient of L / B, whatever the cut. Usually W is B, and nothing is left to do. If the
task weighs in something else, such as tokens, W is known only after the last forward pass, so the
step then multiplies by B / W. Scaling by 1 / B first keeps fp16 gradients in range.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from evenstep.distributed.ranks import Ranks
from evenstep.modules.blocks import Blocks
from evenstep.modules.roots import Roots

Number = torch.Tensor | float
NO_CONTEXT = nullcontext()


class Strategy:
    is_sharded = False
    # Whether the optimizer's own random draws are keyed on the step.
    seeds_the_optimizer = False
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
        return Reducer(module.forward)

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

    def __init__(self, forward: Callable[..., Any]) -> None:
        """With an empty list of batches, `forward` gives a loss of zero."""
        self.forward = forward
        self.loss: Any = None
        self.weight: Any = None

    def start(self, count: int, records: int) -> int:
        """How many passes a rank with `count` micro-batches takes. The others wait for them."""
        self.loss = self.weight = None
        return count or 1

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
