"""Gradient accumulation that gives the same gradient however a step's batch was cut.

The goal is the gradient of L / W, where L is the loss summed over the whole step and W its summed
weight. Each backward pass is of one micro-batch's summed loss times R / B, for R ranks and B
records in the step. Gradients add up over a rank's micro-batches, and DDP or FSDP averages over
the ranks, which cancels R. That leaves the gradient of L / B, whatever the cut. Usually W is B,
and nothing is left to do. If the task weighs in something else, such as tokens, W is known only
after the last forward pass, so `correct_for_weight` then multiplies by B / W. Scaling by 1 / B
first keeps fp16 gradients in range.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import nn

from evenstep.distributed.dtensors import local
from evenstep.distributed.parallel import Number, Parallel
from evenstep.distributed.ranks import Ranks
from evenstep.loaders.base import Loaded
from evenstep.rng import seed_globals
from evenstep.training.step_config import HALF_TYPES, StepConfig
from evenstep.training.task import MAIN, Sums


@dataclass(frozen=True)
class Accumulator:
    parallel: Parallel
    scaler: torch.amp.GradScaler
    config: StepConfig
    ranks: Ranks
    phase: str | None

    def backward(
        self, micro_batches: Iterator[Loaded], count: int, records: int
    ) -> tuple[Number, Number, list[Sums]]:
        """Runs this rank's `count` micro-batches.

        Returns L and W over all ranks, and the other sums of this rank's micro-batches.
        """
        device, scale = self.ranks.device, self.ranks.world_size / records
        purpose = forward_purpose(self.phase)
        loss_sum: Any = None
        weight_sum: Any = None
        all_sums = []
        passes = self.parallel.start_step(count)
        for remaining in range(passes, 0, -1):
            batches = []
            if passes - remaining < count:
                micro_batch, batch = next(micro_batches)
                seed_globals(self.config.seed, purpose, micro_batch.positions.start, device)
                batches = [batch]
            with self.parallel.gradient_sync(remaining == 1):
                with self.config.autocast(device):
                    loss, weight, sums = self.parallel.forward(batches, self.phase)
                if loss.dtype in HALF_TYPES.values():
                    loss = loss.float()
                if loss_sum is None:
                    loss_sum, weight_sum = loss.detach(), weight
                else:
                    loss_sum, weight_sum = loss_sum + loss.detach(), weight_sum + weight
                if sums:
                    all_sums.append(sums)
                if remaining == 1:  # the all-reduce overlaps the backward pass
                    wait_for_sums = self.parallel.start_sum(loss_sum, weight_sum)
                self.scaler.scale(loss).backward(constant(scale, loss.dtype, loss.device))
        return *wait_for_sums(), all_sums


def forward_purpose(phase: str | None) -> str:
    """Each phase draws its own random numbers."""
    return "forward" if phase in (None, MAIN) else f"forward {phase}"


@lru_cache(maxsize=16)
def constant(value: float, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.full((), value, dtype=dtype, device=device)


def correct_for_weight(parameters: list[nn.Parameter], weight: Number, records: int) -> None:
    """Turns the gradient of L / B into that of L / W."""
    on_device = isinstance(weight, torch.Tensor) and not weight.is_cpu  # reading it would wait
    if on_device or float(weight) != records:
        weight = torch.as_tensor(weight)
        correction = torch.where(weight > 0, records / weight, 0.0)
        if gradients := [local(each.grad) for each in parameters if each.grad is not None]:
            # On a GPU, this is one kernel only if the factor has the gradients' dtype.
            is_fp32 = on_device and gradients[0].dtype == torch.float32
            torch._foreach_mul_(gradients, correction.float() if is_fp32 else correction)
