"""Which parameters decay, and which learn at a rate of their own."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from evenstep.errors import UserError, nearest, require_at_least


@dataclass(frozen=True)
class ParamGroups:
    decay_norms_and_biases: bool = True
    # Multiples of `optimizer.lr`, by module name. The longest prefix wins, and 0 freezes.
    lr_scale: dict[str, float] = field(default_factory=dict)

    def of(self, model: nn.Module, peak_lr: float) -> list[dict[str, Any]]:
        """The groups to give an optimizer. Parameters scaled by 0 are frozen here."""
        parameters = dict(model.named_parameters())
        self._check(list(parameters))
        groups: dict[tuple[float, bool], dict[str, Any]] = {}
        for name, parameter in parameters.items():
            prefixes = [prefix for prefix in self.lr_scale if _starts(name, prefix)]
            scale = self.lr_scale[max(prefixes, key=len)] if prefixes else 1.0
            if scale == 0 or not parameter.requires_grad:
                parameter.requires_grad_(False)
                continue
            decays = self.decay_norms_and_biases or parameter.ndim > 1
            options = {"lr": peak_lr * scale} | ({} if decays else {"weight_decay": 0.0})
            groups.setdefault((scale, decays), {"params": [], **options})["params"].append(
                parameter
            )
        if not groups:
            raise UserError("the model has no parameter to train. Check param_groups.lr_scale.")
        return list(groups.values())

    def _check(self, names: list[str]) -> None:
        for prefix, scale in self.lr_scale.items():
            require_at_least(f"param_groups.lr_scale.{prefix}", scale, 0)
            if not any(_starts(name, prefix) for name in names):
                modules = {".".join(name.split(".")[: prefix.count(".") + 1]) for name in names}
                raise UserError(
                    f"param_groups.lr_scale.{prefix} matches no parameter of the model.\n"
                    + nearest(prefix, modules)
                )


def _starts(name: str, prefix: str) -> bool:
    return f"{name}.".startswith(f"{prefix.rstrip('.')}.")
