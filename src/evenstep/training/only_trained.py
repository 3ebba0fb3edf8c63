"""`checkpoint.only_trained`: leaves out the frozen weights that building the model gives anyway."""

import copy
from typing import Any

from torch import nn

from evenstep.distributed.dtensors import is_dtensor, local, whole
from evenstep.distributed.ranks import Ranks
from evenstep.errors import SharedError
from evenstep.training.weights_hash import tensor_hash


def hashes_of_frozen(model: nn.Module) -> dict[str, tuple[str, str]]:
    """Of each whole weight, and of this rank's rows. Call it on the model as it was built."""
    return {
        name: _hashes(each)
        for name, each in model.named_parameters(remove_duplicate=False)
        if not each.requires_grad
    }


def _hashes(weight: nn.Parameter) -> tuple[str, str]:
    digest = tensor_hash(whole(weight))
    return digest, tensor_hash(local(weight)) if is_dtensor(weight) else digest


def without_unchanged(
    state: dict[str, Any], hashes: dict[str, tuple[str, str]], writers: Ranks
) -> dict[str, Any]:
    """A frozen weight that has changed after all, such as a teacher's, is kept."""
    if not hashes:
        return state | {"left_out": {}}
    parts = {key: copy.copy(state[key]) for key in ("model", "ema") if state[key]}
    changed = writers.all_reduce_max(
        [
            any(name not in p or tensor_hash(local(p[name])) != rows for p in parts.values())
            for name, (_, rows) in hashes.items()
        ]
    )
    left_out = {
        name: hashes[name][0] for name, differs in zip(hashes, changed, strict=True) if not differs
    }
    for part in parts.values():
        for name in left_out:
            del part[name]
    return state | parts | {"left_out": left_out}


def completed(state: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """Takes what was left out from the model, which must be as it was built."""
    if not (left_out := state.get("left_out")):
        return state
    own = model.state_dict()
    for name, digest in left_out.items():
        if name not in own or own[name].is_meta or tensor_hash(whole(own[name])) != digest:
            raise SharedError(
                f"the checkpoint holds only trained weights, and the model's frozen {name} is not "
                "the one that it was trained with.\nUse the same pretrained weights, or seed."
            )
    parts = {key: copy.copy(state[key]) for key in ("model", "ema") if state[key] is not None}
    for part in parts.values():
        part.update({name: own[name] for name in left_out})
    return state | parts | {"left_out": {}}
