"""An exponential moving average of the model's weights."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from evenstep.distributed.strategy import Strategy
from evenstep.dtensors import local
from evenstep.modules.modes import changed_by_mode
from evenstep.modules.roots import deep_copy, load_module_state


class EMA:
    """Holds only the averaged parameters. Buffers and all other state are the model's own."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model = model
        self._averages = {
            each: nn.Parameter(_at_least_fp32(each.detach()).clone(), requires_grad=False)
            for each in model.parameters()
            if each.is_floating_point() or each.is_complex()
        }
        self._average: Any = get_ema_multi_avg_fn(decay)
        self._shared: nn.Module | None = None

    @torch.no_grad()
    def update(self) -> None:
        current = [_at_least_fp32(each) for each in self._averages]
        self._average(list(self._averages.values()), current, None)
        self._shared = None

    def module(self, buffers: Iterable[torch.Tensor] = ()) -> nn.Module:
        """A copy of the model in eval mode, with the averaged weights. It shares `buffers`."""
        changing = set(changed_by_mode(self.model))
        weights = {
            each: average
            if each.dtype == average.dtype and each not in changing
            else nn.Parameter(average.to(each.dtype, copy=True), requires_grad=False)
            for each, average in self._averages.items()
        }
        module = deep_copy(self.model, "ema_decay", {**weights, **{each: each for each in buffers}})
        module.eval()
        return module

    def shared_module(self) -> nn.Module:
        """For hooks. It uses the model's own buffers, so a task may keep it as a teacher."""
        if self._shared is None:
            self._shared = self.module(self.model.buffers())
        return self._shared

    def state_dict(self) -> dict[str, Any]:
        return deep_copy(self.model, "ema_decay", self._averages).state_dict()

    def load_state_dict(self, state: dict[str, Any], buffers: Iterable[str]) -> None:
        load_module_state(deep_copy(self.model, "ema_decay", self._averages), state, buffers)


def _at_least_fp32(tensor: torch.Tensor) -> torch.Tensor:
    """In half precision, an update of a thousandth would round to nothing."""
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor


class ShardedEMA(EMA):
    """A sharded model cannot be copied, so the averages are the weights of a second one."""

    def __init__(self, model: nn.Module, decay: float, averaged: nn.Module) -> None:
        self.model, self._averaged, self._shared = model, averaged.eval(), None
        self._average = get_ema_multi_avg_fn(decay)
        # Asked for now, since a model in use has whole weights in the place of some of these.
        self._slices = list(zip(averaged.parameters(), model.parameters(), strict=True))
        for average, weight in self._slices:
            local(average).copy_(local(weight))

    @torch.no_grad()
    def update(self) -> None:
        self._average(*([local(pair[n]) for pair in self._slices] for n in (0, 1)), None)
        self._shared = None

    def module(self, buffers: Iterable[torch.Tensor] = ()) -> nn.Module:
        for name, buffer in self.model.named_buffers(remove_duplicate=False):
            path, _, attribute = name.rpartition(".")
            if hasattr(owner := self._averaged.get_submodule(path), attribute):
                setattr(owner, attribute, buffer)
            else:
                owner.register_buffer(attribute, buffer)
        return self._averaged

    def state_dict(self) -> dict[str, Any]:
        return self.module().state_dict()

    def load_state_dict(self, state: dict[str, Any], buffers: Iterable[str]) -> None:
        load_module_state(self.module(), state, buffers)


def make_ema(model: nn.Module, decay: float | None, strategy: Strategy) -> EMA | None:
    if decay is None:
        return None
    if strategy.ema_model is None:
        return EMA(model, decay)
    return ShardedEMA(model, decay, strategy.ema_model)


def models_to_score(model: nn.Module, ema: EMA | None) -> dict[str, nn.Module]:
    """By the prefix of their metrics."""
    return {"": model} if ema is None else {"": model, "ema/": ema.module()}


def load_weights(state: Mapping[str, Any], modules: dict[str, nn.Module], ema: EMA | None) -> None:
    """A checkpoint without an average starts it at the model's weights."""
    for name, module in modules.items():
        if state[name] is not None:
            load_module_state(module, state[name], state["buffers"].get(name, ()))
    if ema is not None:
        ema.load_state_dict(state["ema"] or state["model"], state["buffers"].get("model", ()))
