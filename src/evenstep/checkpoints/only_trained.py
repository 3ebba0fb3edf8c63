"""`checkpoint.only_trained`: leaves out the frozen weights that building the model gives anyway."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import nn

from evenstep.checkpoints.weights_hash import tensor_hash
from evenstep.distributed.ranks import Ranks
from evenstep.dtensors import is_dtensor, local, whole
from evenstep.errors import SharedError
from evenstep.modules.first_weights import first_value

# By module: the checkpoint's key for the hashes of what is left out, and those of its weights.
LEFT_OUT = {"model": "left_out", "task": "task_left_out"}
_WEIGHTS = {"model": ("model", "ema"), "task": ("task",)}

Hashes = dict[str, tuple[str, str]]  # by name: of the whole weight, and of this rank's rows


def hashes_of_frozen(modules: Mapping[str, nn.Module]) -> dict[str, Hashes]:
    """Call it on the model and the task as they were built."""
    return {
        owner: {
            name: _hashes(each)
            for name, each in module.named_parameters(remove_duplicate=False)
            if not each.requires_grad
        }
        for owner, module in modules.items()
    }


def _hashes(weight: nn.Parameter) -> tuple[str, str]:
    digest = tensor_hash(whole(weight))
    return digest, tensor_hash(local(weight)) if is_dtensor(weight) else digest


def without_unchanged(
    state: dict[str, Any], frozen: dict[str, Hashes], writers: Ranks
) -> dict[str, Any]:
    """A frozen weight that has changed after all, such as a teacher's, is kept."""
    state = state | {key: {} for key in LEFT_OUT.values()}
    for owner, hashes in frozen.items():
        if not hashes:
            continue
        parts = _copies(state, owner)
        changed = [
            any(name not in p or tensor_hash(local(p[name])) != rows for p in parts.values())
            for name, (_, rows) in hashes.items()
        ]
        for name, differs in zip(hashes, writers.all_reduce_max([*changed]), strict=True):
            if not differs:
                state[LEFT_OUT[owner]][name] = hashes[name][0]
                for part in parts.values():
                    del part[name]
        state |= parts
    return state


def completed(saved: Mapping[str, Any], modules: Mapping[str, nn.Module]) -> dict[str, Any]:
    """Takes what was left out from the modules, which must be as they were built."""
    state = dict(saved)
    for owner, module in modules.items():
        if not (left_out := state.get(LEFT_OUT[owner])):
            continue
        own, parts = module.state_dict(), _copies(state, owner)
        for name, digest in left_out.items():
            if name not in own:
                raise SharedError(
                    f"the checkpoint is of a {owner} with {name}, and this one has no such "
                    "weight.\nUse the same keys under `model` as that run, such as its model.lora."
                )
            own[name] = first_value(module, name, own[name])
            if own[name].is_meta or tensor_hash(whole(own[name])) != digest:
                raise SharedError(
                    f"the checkpoint holds only trained weights, and the {owner}'s frozen {name} "
                    "is not the one that it was trained with.\nUse the same pretrained weights, "
                    "or seed."
                )
            for part in parts.values():
                part[name] = own[name]
        state = state | parts | {LEFT_OUT[owner]: {}}
    return state


def _copies(state: dict[str, Any], owner: str) -> dict[str, Any]:
    return {key: copy.copy(state[key]) for key in _WEIGHTS[owner] if state[key] is not None}
