"""Which parameters decay, and which learn at a rate of their own."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from evenstep.dtensors import is_dtensor
from evenstep.errors import UserError, nearest, require_at_least
from evenstep.migrate import format_1_layout
from evenstep.modules.roots import Roots, parameter_names
from evenstep.names import is_under
from evenstep.training.layer_decay import layer_scales
from evenstep.training.optimizer_specs import OptimizerSpec, assign_parameters
from evenstep.training.task import MAIN


@dataclass(frozen=True)
class ParamGroups:
    """The `param_groups` keys."""

    decay_norms_and_biases: bool = True
    # Multiples of `optimizer.lr`, by module name. The longest prefix wins, and 0 freezes.
    lr_scale: dict[Any, Any] = field(default_factory=dict)
    layer_decay: float | None = None
    layers: list[str] | None = None


class Grouping:
    """Sorts the parameters of the model and the task into optimizers, and those into groups.

    It freezes the parameters that are scaled by 0.
    """

    def __init__(self, config: ParamGroups, roots: Roots, specs: dict[str, OptimizerSpec]) -> None:
        self.config, self.scales = config, dict(_dotted(config.lr_scale))
        self.names = parameter_names(roots)
        self._check_prefixes()
        self.old_layout = format_1_layout(roots, self._scale, self._decays)  # before any is frozen
        by_layer, self.notes = layer_scales(roots[""], config.layer_decay, config.layers)
        self.owners, of_model = assign_parameters(specs, self.names), set(roots[""].parameters())
        self._keys: dict[nn.Parameter, tuple[bool, float, bool]] = {}
        for parameter, names in self.names.items():
            if (scale := self._scale_of_tied(names)) == 0:
                parameter.requires_grad_(False)
            scale = (scale or 1.0) * by_layer.get(parameter, 1)  # a hook may unfreeze it
            self._keys[parameter] = parameter in of_model, scale, self._decays(parameter)
        if not any(each.requires_grad for each in self.names):
            raise UserError("the model has no parameter to train. Check param_groups.lr_scale.")
        # The main optimizer takes the rest, if there is any.
        self.specs = {k: v for k, v in specs.items() if k != MAIN or MAIN in self.owners.values()}

    def for_optimizer(
        self, peak_lr: float, name: str = MAIN, without: Container[nn.Parameter] = frozenset()
    ) -> list[dict[str, Any]]:
        """The groups of this optimizer's parameters that require a gradient now."""
        groups: dict[tuple[bool, float, bool, bool], list[nn.Parameter]] = {}
        for parameter, key in self._keys.items():
            if self.owners[parameter] == name and parameter.requires_grad:
                if parameter not in without:
                    # FSDP leaves a scalar whole, and one kernel cannot take both kinds.
                    groups.setdefault((*key, is_dtensor(parameter)), []).append(parameter)
        # Under fp16, the scaler finds the ranks by the first gradient, so the sharded come first.
        ordered = sorted(groups.items(), key=lambda group: not group[0][-1])
        return [
            {"params": parameters, "lr": peak_lr * scale}
            | ({} if decays else {"weight_decay": 0.0})
            for (_, scale, decays, _), parameters in ordered
        ]

    def take_new_parameters(self, roots: Roots) -> None:
        """A strategy may put new parameters in the place of the old, which must then be freed."""
        by_name = {names[0]: each for each, names in parameter_names(roots).items()}
        new = {old: by_name[names[0]] for old, names in self.names.items()}
        self.names = {new[old]: each for old, each in self.names.items()}
        self.owners = {new[old]: each for old, each in self.owners.items()}
        self._keys = {new[old]: each for old, each in self._keys.items()}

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
