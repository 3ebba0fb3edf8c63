"""Which parameters decay, and which learn at a rate of their own."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from evenstep.errors import UserError, nearest, require_at_least
from evenstep.names import is_under
from evenstep.training.modules import Roots, parameter_names


@dataclass(frozen=True)
class ParamGroups:
    """The `param_groups` keys."""

    decay_norms_and_biases: bool = True
    # Multiples of `optimizer.lr`, by module name. The longest prefix wins, and 0 freezes.
    lr_scale: dict[Any, Any] = field(default_factory=dict)


class Grouping:
    """Sorts the parameters of the model and the task into groups. It freezes those scaled by 0."""

    def __init__(self, config: ParamGroups, roots: Roots) -> None:
        self.config, self.scales = config, dict(_dotted(config.lr_scale))
        self.names = parameter_names(roots)
        self._check_prefixes()
        self.format_1_layout = self._format_1_layout(roots)
        self.notes: list[str] = []
        self._groups: dict[tuple[bool, float, bool], list[nn.Parameter]] = {}
        of_model = set(roots[""].parameters())
        for parameter, names in self.names.items():
            scale = self._scale_of_tied(names)
            if scale == 0:
                parameter.requires_grad_(False)
            if parameter.requires_grad:
                key = parameter in of_model, scale, self._decays(parameter)
                self._groups.setdefault(key, []).append(parameter)
        if not self._groups:
            raise UserError("the model has no parameter to train. Check param_groups.lr_scale.")

    def for_optimizer(self, peak_lr: float) -> list[dict[str, Any]]:
        return [
            {"params": list(parameters), "lr": peak_lr * scale}
            | ({} if decays else {"weight_decay": 0.0})
            for (_, scale, decays), parameters in self._groups.items()
        ]

    def _decays(self, parameter: nn.Parameter) -> bool:
        return self.config.decay_norms_and_biases or parameter.ndim > 1

    def _scale(self, name: str) -> float | None:
        prefixes = [prefix for prefix in self.scales if is_under(name, (prefix,))]
        return self.scales[max(prefixes, key=len)] if prefixes else None

    def _scale_of_tied(self, names: list[str]) -> float:
        scales = [scale for scale in map(self._scale, names) if scale is not None]
        chosen = 0 if 0 in scales else next(iter(scales), 1.0)
        if scales and scales != [chosen] * len(names):
            self.notes.append(f"{' and '.join(names)} are one weight, with lr_scale {chosen:g}.")
        return chosen

    def _check_prefixes(self) -> None:
        names = [name for each in self.names.values() for name in each]
        for prefix in self.scales:
            if not any(is_under(name, (prefix,)) for name in names):
                modules = {".".join(name.split(".")[: prefix.count(".") + 1]) for name in names}
                raise UserError(
                    f"param_groups.lr_scale.{prefix} matches no parameter of the model.\n"
                    + nearest(prefix, modules)
                )

    def _format_1_layout(self, roots: Roots) -> list[list[str]]:
        """The groups of a format 1 checkpoint, which stores no names. The task's were one group."""
        groups: dict[object, list[str]] = {}
        for name, parameter in roots[""].named_parameters():
            scale = self._scale(name)
            if scale != 0 and parameter.requires_grad:
                groups.setdefault((scale or 1.0, self._decays(parameter)), []).append(name)
        if "task" in roots and (own := list(roots["task"].parameters())):
            groups["task"] = [self.names[parameter][0] for parameter in own]
        return list(groups.values())


def _dotted(scales: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Hydra reads `lr_scale.layer4.0=0.5` as nested keys."""
    for key, value in scales.items():
        name = f"{prefix}{key}".rstrip(".")
        if isinstance(value, dict):
            yield from _dotted(value, f"{name}.")
            continue
        if type(value) not in (int, float):
            raise UserError(f"param_groups.lr_scale.{name}={value}, but it must be a number.")
        require_at_least(f"param_groups.lr_scale.{name}", value, 0)
        yield name, value
