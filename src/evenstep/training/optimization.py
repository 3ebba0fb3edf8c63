"""From gradients to new weights: the learning rate, clipping, loss scaling and the optimizer."""

from typing import Any

import torch
from torch import nn

from evenstep.training.step_config import StepConfig


class Optimization:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        peak_lr: float,
        config: StepConfig,
        device: torch.device,
    ) -> None:
        self.optimizer, self.peak_lr, self.config = optimizer, peak_lr, config
        self.parameters = [each for group in optimizer.param_groups for each in group["params"]]
        self.scaler = torch.amp.GradScaler(device.type, enabled=config.precision == "fp16")
        self.lr = 0.0  # of the latest step
        self._peaks = [group["lr"] for group in optimizer.param_groups]

    def step(self, lr_factor: float) -> None:
        """Applies and clears the gradients, with each group at this share of its peak rate."""
        self.lr = self.peak_lr * lr_factor
        for group, peak in zip(self.optimizer.param_groups, self._peaks, strict=True):
            group["lr"] = peak * lr_factor
        if self.config.clip_grad_norm is not None:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.parameters, self.config.clip_grad_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        for parameter in self.parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "lr": self.lr,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["optimizer"] is not None:
            # The hyperparameters come from the config, and not from the checkpoint.
            groups = self.optimizer.state_dict()["param_groups"]
            self.optimizer.load_state_dict({**state["optimizer"], "param_groups": groups})
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self.lr = state["lr"]
