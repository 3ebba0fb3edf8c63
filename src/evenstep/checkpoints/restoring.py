"""Brings rank 0's checkpoint to every rank, one tensor at a time, and keeps no copy of it.

Where all ranks see the file, each reads its own part, by memory map. Otherwise rank 0 sends it.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import distributed as dist

from evenstep.checkpoints.files import WEIGHTS, read_checkpoint
from evenstep.checkpoints.shard_files import Stored, is_tensor_or_stored
from evenstep.checkpoints.state import Layout
from evenstep.containers import map_with_paths
from evenstep.distributed.ranks import Ranks
from evenstep.dtensors import empty_sharded, is_dtensor, local, own_rows
from evenstep.errors import UserError
from evenstep.modules.roots import Roots, by_checkpoint_key, parameter_names

_SMALL = 1024  # elements. Such a tensor travels with the rest of the state

State = dict[str, Any]


def for_this_rank(
    saved: Mapping[str, Any] | None,
    path: Path | None,
    ranks: Ranks,
    roots: Roots,
    old_layout: Layout,
) -> State:
    """A collective. Only rank 0 needs the `state`, and the `path` if it was read from one file.

    `old_layout` stands in for the optimizer's layout, which a checkpoint of format 1 lacks.
    """
    state = None if saved is None else dict(saved)
    own = state if ranks.world_size == 1 else _read_by_all(state, path, ranks)
    is_sent = own is None
    if own is None:
        outline = map_with_paths(state, _is_large, lambda _, each: _on_meta(each))
        received = ranks.broadcast(outline)
        own = state or received
    if own.get("optimizer") is not None and own["optimizer_layout"] is None:
        own = own | {"optimizer_layout": old_layout}
    like = _sharded_like(own, roots)

    def place(at: list[Any], value: Stored | torch.Tensor) -> torch.Tensor:
        model, is_own = like(at, value), isinstance(value, Stored)
        target = None if model is None else empty_sharded(value.shape, value.dtype, model)
        if isinstance(value, Stored):
            if not is_sent:
                return value.read(target)
            value = value.read()
        if is_sent and (is_own or _is_large(value) or value.is_meta):
            value, is_own = _sent(value, ranks), is_own or not ranks.is_rank_zero
        if target is not None:
            local(target).copy_(own_rows(value, target))
            return target
        # A module copies what it loads, but an optimizer would go on using the mapped file.
        return value if is_own or (at[0] in WEIGHTS and len(at) == 2) else value.clone()

    return map_with_paths(own, is_tensor_or_stored, place)


def _read_by_all(state: State | None, path: Path | None, ranks: Ranks) -> State | None:
    """None unless every rank finds the same save under that path."""

    def stamp(state: State | None) -> Any:
        return state and [state["step"], state["tracker"]["seconds"], state["weights_hash"]]

    if (found := ranks.broadcast(path and [str(path), stamp(state)])) is None:
        return None
    if not ranks.is_rank_zero:
        try:
            state = dict(read_checkpoint(Path(found[0]), verify=False))
        except UserError:
            state = None
    return None if ranks.all_reduce_max([stamp(state) != found[1]])[0] else state


def _is_large(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() > _SMALL and value.layout == torch.strided and not value.is_quantized
    return isinstance(value, Stored)


def _on_meta(value: Stored | torch.Tensor) -> torch.Tensor:
    return torch.empty(value.shape, dtype=value.dtype, device="meta")


def _sent(value: torch.Tensor, ranks: Ranks) -> torch.Tensor:
    tensor = torch.empty_like(value, device="cpu") if value.is_meta else value.contiguous()
    dist.broadcast(tensor.reshape(-1).view(torch.uint8), 0, ranks.host_group)
    return tensor


def _sharded_like(state: State, roots: Roots) -> Callable[[list[Any], Any], Any]:
    """For a tensor of the state: the DTensor that it is to be sharded like, or None."""
    parameters = {names[0]: parameter for parameter, names in parameter_names(roots).items()}
    if not any(map(is_dtensor, parameters.values())):
        return lambda *_: None
    weights = {key: module.state_dict() for key, module in by_checkpoint_key(roots).items()}
    weights["ema"] = weights["model"]
    any_weight = next(iter(parameters.values()))
    sharded = {tuple(at) for at, *_ in (state.get("shards") or {}).get("tensors", ())}
    owners: dict[tuple[Any, ...], torch.Tensor] = {}  # by the path of their state
    others = [(("optimizers", name), each) for name, each in state.get("optimizers", {}).items()]
    for prefix, own in [((), state), *others]:
        if own.get("optimizer") is not None:
            layout = own["optimizer_layout"]
            numbers = (n for group in own["optimizer"]["param_groups"] for n in group["params"])
            names = (name for group in layout for name in group)
            for place, (number, name) in enumerate(zip(numbers, names, strict=False)):
                if name in parameters:
                    owners[(*prefix, "optimizer", "state", number)] = parameters[name]
                    owners[(*prefix, "train_weights", place)] = parameters[name]

    def like(at: list[Any], value: Stored | torch.Tensor) -> Any:
        if at[0] in weights:
            found = weights[at[0]].get(at[1])
        else:
            found = owners.get(tuple(at), owners.get(tuple(at[:-1])))
        if found is not None:
            return found if is_dtensor(found) and found.shape == value.shape else None
        return any_weight if tuple(at) in sharded else None  # a callback's own

    return like
