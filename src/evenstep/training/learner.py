"""One optimizer step, with the same gradient however its batch was sliced."""

import copy
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import get_ema_multi_avg_fn

from evenstep.errors import UserError
from evenstep.keys import seed_globals
from evenstep.loaders.feed import Loaded
from evenstep.training.losses import Losses, Number
from evenstep.training.param_groups import ParamGroups
from evenstep.training.ranks import Ranks
from evenstep.training.task import Objective, Task

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_NOTHING = nullcontext()


@dataclass(frozen=True, kw_only=True)
class Options:
    """The config's top-level keys that shape a step."""

    seed: int = 0
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    compile: bool = False
    clip_grad_norm: float | None = None
    ema_decay: float | None = None
    find_unused_parameters: bool = False
    param_groups: ParamGroups = field(default_factory=ParamGroups)

    def __post_init__(self) -> None:
        if self.clip_grad_norm is not None and not self.clip_grad_norm > 0:
            raise UserError(
                f"clip_grad_norm={self.clip_grad_norm}, but it must be above 0 or null."
            )
        if self.ema_decay is not None and not 0 < self.ema_decay < 1:
            raise UserError(f"ema_decay={self.ema_decay}, but it must be between 0 and 1, or null.")

    def autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        if self.precision == "fp32":
            return _NOTHING
        return torch.autocast(device.type, _HALF_TYPES[self.precision])


class Learner:
    def __init__(
        self,
        model: nn.Module,
        task: Task,
        make_optimizer: Callable[[list[dict[str, Any]]], torch.optim.Optimizer],
        peak_lr: float,
        options: Options,
        ranks: Ranks,
    ) -> None:
        self.model, self.task, self.options, self.ranks = model, task, options, ranks
        self.objective = Objective(model, task, options.find_unused_parameters).to(ranks.device)
        self.objective.train()
        groups = options.param_groups.of(model, peak_lr)
        if isinstance(task, nn.Module) and (own := list(task.parameters())):
            groups.append({"params": own, "lr": peak_lr})
        self.optimizer = make_optimizer(groups)
        self.peak_lr, self.lr = peak_lr, 0.0
        self._peaks = [group["lr"] for group in self.optimizer.param_groups]
        self._trained = [p for group in self.optimizer.param_groups for p in group["params"]]
        self.scaler = torch.amp.GradScaler(ranks.device.type, enabled=options.precision == "fp16")
        self.losses = Losses()

        self._forward: Any = self.objective.forward
        if ranks.world_size > 1:
            self._forward = DistributedDataParallel(
                self.objective, find_unused_parameters=options.find_unused_parameters
            )
            self._settle_buckets()
        self.ema = None if options.ema_decay is None else copy.deepcopy(model).requires_grad_(False)
        if options.compile:
            self.objective.model = torch.compile(model)  # type: ignore[assignment]

    def _settle_buckets(self) -> None:
        """DDP regroups the gradients after its first step, which changes how their sums round.

        An idle step gets that over with, so that a resumed run rounds as the unbroken one does.
        """
        self._forward([])[0].backward()
        self.objective.zero_grad()

    def update(
        self, step: int, micro_batches: Iterable[Loaded], count: int, records: int, lr_share: float
    ) -> None:
        """Trains on this rank's `count` micro-batches of a step of `records` over all ranks."""
        weight = self._accumulate(step, iter(micro_batches), count, records)
        self.lr = self.peak_lr * lr_share
        for group, peak in zip(self.optimizer.param_groups, self._peaks, strict=True):
            group["lr"] = peak * lr_share
        self._apply(weight, records)

    def _accumulate(self, step: int, micro_batches: Any, count: int, records: int) -> Number:
        """Leaves the gradient of (the summed loss / records), and returns the step's weight."""
        ranks, scale = self.ranks, self.ranks.world_size / records  # DDP takes the ranks' mean
        loss_sum: Any = None
        weight_sum: Any = 0
        exchange = None
        for left in range(max(count, 1), 0, -1):
            batches = []
            if count:
                micro_batch, batch = next(micro_batches)
                seed_globals(
                    self.options.seed, "forward", micro_batch.positions.start, ranks.device
                )
                batches = [batch]
            with self._forward.no_sync() if left > 1 and ranks.world_size > 1 else _NOTHING:
                with self.options.autocast(ranks.device):
                    loss, weight = self._forward(batches)
                if loss.dtype in _HALF_TYPES.values():
                    loss = loss.float()
                loss_sum = loss.detach() if loss_sum is None else loss_sum + loss.detach()
                weight_sum = weight_sum + weight
                if left == 1 and ranks.world_size > 1:  # travels while the backward pass runs
                    totals = torch.zeros(2, dtype=torch.float64, device=ranks.device)
                    loss_sum, weight_sum = totals[0].add_(loss_sum), totals[1].add_(weight_sum)
                    exchange = dist.all_reduce(totals, async_op=True)
                self.scaler.scale(loss).backward(torch.full_like(loss, scale))
        if exchange is not None:
            exchange.wait()
        self.losses.add(step, loss_sum, weight_sum)
        return weight_sum

    def _apply(self, weight: Number, records: int) -> None:
        on_device = isinstance(weight, torch.Tensor) and not weight.is_cpu
        if on_device or weight != records:  # the task counts something other than records
            weight = torch.as_tensor(weight)
            correction = torch.where(weight > 0, records / weight, 0.0)
            for parameter in self._trained:
                if parameter.grad is not None:
                    parameter.grad.mul_(correction)
        if self.options.clip_grad_norm is not None:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self._trained, self.options.clip_grad_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        for parameter in self._trained:
            parameter.grad = None
        if self.ema is not None:
            average: Any = get_ema_multi_avg_fn(self.options.ema_decay)  # type: ignore[arg-type]
            average(list(self.ema.parameters()), list(self.model.parameters()), None)

    def scored_models(self) -> dict[str, nn.Module]:
        """The plain models by their metrics' prefix, with rank 0's buffers as in a checkpoint."""
        if self.ranks.world_size > 1:
            for buffer in self.model.buffers():
                dist.broadcast(buffer, 0)
        return {"": self.model} | ({} if self.ema is None else {"ema/": self._whole_ema(self.ema)})

    def _whole_ema(self, ema: nn.Module) -> nn.Module:
        for averaged, current in zip(ema.buffers(), self.model.buffers(), strict=True):
            averaged.copy_(current)
        return ema

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "task": self.task.state_dict() if isinstance(self.task, nn.Module) else None,
            "ema": None if self.ema is None else self._whole_ema(self.ema).state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "losses": self.losses.state_dict(),
            "lr": self.lr,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        if isinstance(self.task, nn.Module) and state["task"] is not None:
            self.task.load_state_dict(state["task"])
        if self.ema is not None:
            self.ema.load_state_dict(state["ema"] or state["model"])
        if state["optimizer"] is not None:
            # The config, and not the checkpoint, says what the hyperparameters are.
            groups = self.optimizer.state_dict()["param_groups"]
            self.optimizer.load_state_dict({**state["optimizer"], "param_groups": groups})
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self.losses.load_state_dict(state["losses"])
        self.lr = state["lr"]
