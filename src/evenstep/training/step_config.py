"""The config's top-level keys that shape one optimizer step."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Literal

import torch

from evenstep.distributed.strategy import NO_CONTEXT
from evenstep.errors import UserError
from evenstep.training.param_groups import ParamGroups

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
CompileMode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
_WITHOUT_CUDA_GRAPHS: dict[CompileMode | None, CompileMode] = {
    "reduce-overhead": "default",
    "max-autotune": "max-autotune-no-cudagraphs",
}


@dataclass(frozen=True, kw_only=True)
class StepConfig:
    seed: int = 0
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    micro_batch_size: int | None = None
    exact: bool = False
    compile: bool = False
    compile_mode: CompileMode | None = None
    clip_grad_norm: float | None = None
    ema_decay: float | None = None
    find_unused_parameters: bool = False
    keep_in_eval: list[str] = field(default_factory=list)
    skip_steps: list[list[int]] = field(default_factory=list)
    param_groups: ParamGroups = field(default_factory=ParamGroups)

    def __post_init__(self) -> None:
        if self.clip_grad_norm is not None and not self.clip_grad_norm > 0:
            raise UserError(
                f"clip_grad_norm={self.clip_grad_norm}, but it must be above 0 or null."
            )
        if self.ema_decay is not None and not 0 < self.ema_decay < 1:
            raise UserError(f"ema_decay={self.ema_decay}, but it must be between 0 and 1, or null.")
        for span in self.skip_steps:
            if len(span) != 2 or not 1 <= span[0] <= span[1]:
                raise UserError(
                    f"skip_steps has {span}, but it takes a first and a last step, from 1.\n"
                    "For example: 'skip_steps=[[37,37],[90,95]]'"
                )

    def skips(self, step: int) -> bool:
        return any(first <= step <= last for first, last in self.skip_steps)

    @property
    def safe_compile_mode(self) -> CompileMode | None:
        """No CUDA graphs under accumulation, where a pass would overwrite earlier gradients."""
        if self.micro_batch_size is None:
            return self.compile_mode
        return _WITHOUT_CUDA_GRAPHS.get(self.compile_mode, self.compile_mode)

    def autocast(self, device: torch.device) -> AbstractContextManager[object]:
        if self.precision == "fp32":
            return NO_CONTEXT
        return torch.autocast(device.type, HALF_TYPES[self.precision])
