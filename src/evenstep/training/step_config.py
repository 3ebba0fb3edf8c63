"""The config's top-level keys that shape one optimizer step."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Literal

import torch

from evenstep.errors import UserError
from evenstep.training.param_groups import ParamGroups

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
CompileMode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
_WITHOUT_CUDA_GRAPHS: dict[CompileMode | None, CompileMode] = {
    "reduce-overhead": "default",
    "max-autotune": "max-autotune-no-cudagraphs",
}
_NO_CONTEXT = nullcontext()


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
    param_groups: ParamGroups = field(default_factory=ParamGroups)

    def __post_init__(self) -> None:
        if self.exact and self.micro_batch_size is None:
            raise UserError(
                "exact=true needs micro_batch_size, since the cut of a batch must not depend on "
                "the ranks.\nSet it to batch_size divided by the most ranks that you will use."
            )
        if self.clip_grad_norm is not None and not self.clip_grad_norm > 0:
            raise UserError(
                f"clip_grad_norm={self.clip_grad_norm}, but it must be above 0 or null."
            )
        if self.ema_decay is not None and not 0 < self.ema_decay < 1:
            raise UserError(f"ema_decay={self.ema_decay}, but it must be between 0 and 1, or null.")

    @property
    def safe_compile_mode(self) -> CompileMode | None:
        """No CUDA graphs under accumulation, where a pass would overwrite earlier gradients."""
        if self.micro_batch_size is None:
            return self.compile_mode
        return _WITHOUT_CUDA_GRAPHS.get(self.compile_mode, self.compile_mode)

    def autocast(self, device: torch.device) -> AbstractContextManager[object]:
        if self.precision == "fp32":
            return _NO_CONTEXT
        return torch.autocast(device.type, HALF_TYPES[self.precision])
