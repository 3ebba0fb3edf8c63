"""A pretrained model under `parallel.meta_init`: its weights stay in their files until needed.

transformers maps a file's tensors into memory, and copies them only to change their type. So the
model is loaded in the files' own type, and then keeps those tensors aside.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def stored_type(repository: str, revision: str | None) -> str | None:
    """That of the files' weights, if they have only one."""
    from transformers.utils import cached_file
    from transformers.utils.hub import get_checkpoint_shard_files

    paths = []
    for name in ("model.safetensors", "model.safetensors.index.json"):
        try:
            paths = [cached_file(repository, name, revision=revision)]
        except OSError:
            continue
        if name.endswith(".json"):
            paths = get_checkpoint_shard_files(repository, paths[0], revision=revision)[0]
        break
    kinds = set()
    for path in paths:
        with safe_open(Path(path), "pt") as file:
            kinds |= {file.get_slice(name).get_dtype() for name in list(file.keys())}
    floats = kinds & _TYPES.keys()
    return _TYPES[floats.pop()] if len(floats) == 1 else None


def put_weights_aside(
    model: Any, build_empty: Callable[[], nn.Module], adapt: Callable[[Any], Any]
) -> nn.Module:
    """The adapted model, on the meta device, with the types and buffers of `build_empty`'s."""
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False), torch.random.fork_rng([]):
        skeleton = build_empty()
    saved = model.state_dict()
    for name, buffer in skeleton.named_buffers():
        # One that the files lack was computed in their type, and so is less precise.
        path, _, attribute = name.rpartition(".")
        value = saved[name].to(buffer.dtype) if name in saved else buffer
        setattr(model.get_submodule(path), attribute, value)
    del saved
    types = {each: skeleton.get_parameter(name).dtype for name, each in model.named_parameters()}
    whole = adapt(model)
    weights = {name: each.detach() for name, each in whole.named_parameters(remove_duplicate=False)}
    empty = {}
    for parameter in whole.parameters():
        dtype = types.get(parameter, torch.float32)  # as peft has its adapters
        blank = torch.empty_like(parameter, dtype=dtype, device="meta")
        empty[parameter] = nn.Parameter(blank, parameter.requires_grad)
    for module in whole.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, empty.get(parameter, parameter))
    whole.stored_weights = lambda name: weights[name]  # a function, which copies of the model share
    return whole
