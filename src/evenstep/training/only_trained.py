"""`checkpoint.only_trained`: leaves out the frozen weights that building the model gives anyway."""

import copy
from typing import Any

from torch import nn

from evenstep.errors import SharedError
from evenstep.training.checkpoints import weights_hash


def hashes_of_frozen(model: nn.Module) -> dict[str, str]:
    """Call it on the model as it was built."""
    named = model.named_parameters(remove_duplicate=False)
    return {
        name: weights_hash({"": each.detach()}) for name, each in named if not each.requires_grad
    }


def without_unchanged(state: dict[str, Any], hashes: dict[str, str]) -> dict[str, Any]:
    """A frozen weight that has changed after all, such as a teacher's, is kept."""
    parts = {key: copy.copy(state[key]) for key in ("model", "ema") if hashes and state[key]}
    left_out = {
        name: digest
        for name, digest in hashes.items()
        if all(name in part and weights_hash({"": part[name]}) == digest for part in parts.values())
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
        if name not in own or weights_hash({"": own[name]}) != digest:
            raise SharedError(
                f"the checkpoint holds only trained weights, and the model's frozen {name} is not "
                "the one that it was trained with.\nUse the same pretrained weights, or seed."
            )
    parts = {key: copy.copy(state[key]) for key in ("model", "ema") if state[key] is not None}
    for part in parts.values():
        part.update({name: own[name] for name in left_out})
    return state | parts | {"left_out": {}}
