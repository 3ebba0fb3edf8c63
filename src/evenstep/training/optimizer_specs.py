"""The `optimizer` and `optimizers` keys: which optimizer trains which parameters, and when."""

from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from evenstep.errors import UserError, nearest, require_at_least
from evenstep.training.task import MAIN


@dataclass(frozen=True)
class OptimizerSpec:
    key: str  # in the config
    node: dict[str, Any]  # its `_target_` and arguments
    params: list[str]
    ndim: int | None
    every: int

    @property
    def lr(self) -> float:
        return self.node["lr"]


def read_specs(main: dict[str, Any], others: dict[str, Any]) -> dict[str, OptimizerSpec]:
    specs = {MAIN: _spec("optimizer", main, [], None)}
    for name, node in others.items():
        if node is None:
            continue
        key, node = f"optimizers.{name}", dict(node)
        params, ndim = node.pop("params", None), node.pop("ndim", None)
        if name == MAIN:
            raise UserError(f"{key} has the main optimizer's name. Give it another.")
        if not (isinstance(params, list) and params):
            raise UserError(f"{key}.params must list the modules that it trains, as in [head].")
        specs[name] = _spec(key, node, list(map(str, params)), ndim)
    return specs


def assign_parameters(
    specs: dict[str, OptimizerSpec], names: dict[nn.Parameter, list[str]]
) -> dict[nn.Parameter, str]:
    """Each parameter's optimizer."""
    owners = dict.fromkeys(names, MAIN)
    for owner, spec in specs.items():
        for pattern in spec.params:
            found = [
                parameter
                for parameter, aliases in names.items()
                if spec.ndim in (None, parameter.ndim)
                and any(fnmatchcase(f"{each}.", f"{pattern}.*") for each in aliases)
            ]
            if not found:
                depth = pattern.count(".") + 1
                known = {".".join(each[0].split(".")[:depth]) for each in names.values()}
                kind = "parameter" if spec.ndim is None else f"parameter of ndim={spec.ndim}"
                raise UserError(
                    f"{spec.key}.params has {pattern}, which matches no {kind}.\n"
                    + nearest(pattern, known - {pattern})
                )
            for parameter in found:
                if owners[parameter] not in (MAIN, owner):
                    raise UserError(
                        f"{names[parameter][0]} is in the params of both optimizers."
                        f"{owners[parameter]} and {spec.key}. Give it to one of them."
                    )
                owners[parameter] = owner
    return owners


def check_phases(
    phases: Collection[str], specs: dict[str, OptimizerSpec], trained: dict[str, str]
) -> None:
    """`trained` names, for each optimizer that has any, one parameter that it would train."""
    for name in phases:
        if name not in specs:
            raise UserError(
                f"the task has a phase {name}, but no optimizer of that name has parameters.\n"
                + (
                    "The other optimizers take them all. Name the phase after one of those."
                    if name == MAIN
                    else f"Add optimizers.{name}, with its _target_, lr and params."
                )
            )
    for name, spec in specs.items():
        if phases and name not in phases and name in trained:
            raise UserError(
                f"{spec.key} holds {trained[name]}, but the task has no phase named {name}, so it "
                "would never be trained.\nAdd the phase, give the parameter to another optimizer, "
                "or freeze it."
            )
        if not phases and spec.every != 1:
            raise UserError(
                f"{spec.key}.every={spec.every} needs a task with phases. With one loss, every "
                "optimizer steps at every step."
            )


def _spec(key: str, node: dict[str, Any], params: list[str], ndim: int | None) -> OptimizerSpec:
    node = dict(node)
    if type(every := node.pop("every", 1)) is not int:
        raise UserError(f"{key}.every={every}, but it must be a whole number of steps.")
    require_at_least(f"{key}.every", every, 1)
    if not isinstance(node.get("lr"), int | float):
        raise UserError(
            f"{key}.lr={node.get('lr')}, but it must be a number: the peak learning rate."
        )
    require_at_least(f"{key}.lr", node["lr"], 0)
    return OptimizerSpec(key, node, params, ndim, every)
