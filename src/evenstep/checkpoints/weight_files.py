"""Files that hold only weights: an average, an export, or a state dict from anywhere."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import load_file
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

from evenstep.checkpoints.files import Checkpoints, read_checkpoint
from evenstep.checkpoints.state import Checkpoint
from evenstep.errors import UserError
from evenstep.serialization import load
from evenstep.storage import replacing, require_format

FORMAT = 1  # of an average


def read_weights(path: Path) -> dict[str, Any] | None:
    """Its `model`, and any `task`. None for a run's whole checkpoint."""
    if path.parent.name == "checkpoints" and (path.parent.parent / "run.json").exists():
        if path.stem in ("best", "last") or "step-" in path.stem:
            return None  # even if it is damaged, which `read_checkpoint` explains better
    try:
        content = (
            load_file(path) if path.suffix == ".safetensors" else load(path, map_location="cpu")
        )
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} cannot be loaded with weights_only=True.\nSave only the weights: "
            "torch.save(model.state_dict(), FILE)"
        ) from error
    except Exception as error:  # a damaged file can surface as nearly anything
        raise UserError(f"{path} is no file of weights, or is damaged: {error}") from error
    content = content if isinstance(content, Mapping) else {}
    if "format" in content and "tracker" in content:
        return None
    if "average_of" in content:
        require_format(path, content, FORMAT)
        return {"model": content["model"], "task": content["task"]}
    inner = (content.get(key) for key in ("model", "state_dict", "model_state_dict"))
    state: Any = next((each for each in inner if isinstance(each, Mapping)), content)
    if not any(map(torch.is_tensor, state.values())):
        raise UserError(f"{path} holds no state dict, neither whole nor under the key `model`.")
    for wrapper in ("_orig_mod.", "module.", "_orig_mod."):  # of torch.compile and DDP
        if all(name.startswith(wrapper) for name in state):
            consume_prefix_in_state_dict_if_present(state, wrapper)
    return {"model": state}


def read_for_run(run: Path, path: Path, only_weights: bool) -> Checkpoint:
    """A file of weights gets the rest, such as what it says of the data, from the run's own."""
    if (weights := read_weights(path)) is None:
        return read_checkpoint(path, only_weights=only_weights)
    own = read_checkpoint(Checkpoints(run).named_or_best(None), only_weights=True)
    unknown: dict[str, Any] = {"ema": None, "step": None, "weights_hash": None, "left_out": {}}
    if weights.get("task") is None:
        weights.pop("task", None)
    else:
        unknown["task_left_out"] = {}
    return cast(Checkpoint, {**own, **unknown, **weights})


def write_average(path: Path, weights: dict[str, Any], sources: list[Path]) -> None:
    with replacing(path) as file:
        torch.save({"format": FORMAT, "average_of": list(map(str, sources)), **weights}, file)


def is_average(path: Path) -> bool:
    try:
        return "average_of" in load(path, map_location="meta")
    except Exception:
        return False
