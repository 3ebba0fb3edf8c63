"""Whether a model and its optimizers can be sharded, and what the plan says of `parallel`."""

from collections import Counter
from contextlib import suppress

import torch
from torch import nn

from evenstep.config.factory import Factory
from evenstep.errors import UserError
from evenstep.modules.blocks import Blocks
from evenstep.modules.first_weights import FirstWeights, is_on_meta
from evenstep.modules.roots import Roots, parameter_names
from evenstep.names import is_under


def check_can_shard(roots: Roots, blocks: Blocks, factory: Factory) -> None:
    settings, model = factory.settings, roots[""]
    if is_on_meta(model):  # one block of each kind shows what the rest would
        in_model = {n: each for n, each in blocks.items() if not is_under(n, ("task",))}
        first = FirstWeights(model, in_model, settings.seed)
        for name in ("", *{type(each): name for name, each in in_model.items()}.values()):
            first.draw(name)
    if settings.parallel.kind != "fsdp":
        return
    _check_parameters(roots, blocks)
    _check_optimizers(factory)


def _check_parameters(roots: Roots, blocks: Blocks) -> None:
    dtypes: dict[str, torch.dtype] = {}
    for parameter, (name, *_) in parameter_names(roots).items():
        if parameter.ndim == 0:  # it stays whole
            continue
        block = next((each for each in blocks if is_under(name, (each,))), "")
        if parameter.requires_grad and dtypes.setdefault(block, parameter.dtype) != parameter.dtype:
            raise UserError(
                f"parallel=fsdp needs one type for a block's trained weights, but {name} is "
                f"{parameter.dtype} beside {dtypes[block]}.\nKeep them in fp32, and set precision."
            )


def _check_optimizers(factory: Factory) -> None:
    """A step on one small weight shows whether the state can be sharded as the weights are."""
    for spec in factory.optimizer_specs().values():
        weight, state = nn.Parameter(torch.ones(4, 6)), {}
        weight.grad = torch.ones(4, 6)
        with suppress(Exception):  # it may need the real parameters, which step 1 then shows
            optimizer = factory.optimizer(spec, [{"params": [weight], "lr": spec.lr}])
            optimizer.step()
            state = optimizer.state[weight]
        for name, value in state.items():
            if isinstance(value, torch.Tensor) and value.numel() > 1 and value.shape != (4, 6):
                raise UserError(
                    f"parallel=fsdp cannot shard {spec.key}: its state `{name}` has another shape "
                    "than the weights.\nUse an optimizer such as AdamW, or parallel=ddp."
                )


def describe_parallel(roots: Roots, blocks: Blocks, factory: Factory) -> tuple[str, list[str]]:
    """The plan's row, and its notes."""
    config, shards, parts, notes = factory.settings.parallel, factory.shards, [], []
    if shards > 1:
        copies = factory.world_size // shards
        parts.append(f"FSDP over {shards} ranks" + (f", in {copies} copies" if copies > 1 else ""))
    elif config.kind == "fsdp":
        notes.append("On one rank, parallel=fsdp has nothing to shard.")
    if blocks and (shards > 1 or config.activation_checkpointing):
        kinds = Counter(type(each).__name__ for each in blocks.values())
        listed = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
        again = ", recomputed in the backward pass" if config.activation_checkpointing else ""
        parts.append(f"blocks: {listed}{again}")
    if shards > 1:
        sizes = {names[0]: each.numel() for each, names in parameter_names(roots).items()}
        rest = sum(size for name, size in sizes.items() if not is_under(name, tuple(blocks)))
        if rest > sum(sizes.values()) / 2:
            modules = (each for root in roots.values() for each in root.modules())
            lists = (each for each in modules if isinstance(each, nn.ModuleList | nn.Sequential))
            members = Counter(type(m).__name__ for each in lists for m in each if [*m.parameters()])
            such_as = "".join(
                f", such as {name}" for name, _ in members.most_common(1) if not blocks
            )
            notes.append(
                f"{rest / sum(sizes.values()):.0%} of the weights are in no block, and so are "
                "whole on every rank during a step. parallel.blocks names the blocks' "
                f"classes{such_as}."
            )
    if hasattr(roots[""], "stored_weights"):
        notes.append("The pretrained weights are read from their files a block at a time.")
    elif config.meta_init:
        own = " and then init_weights()" if hasattr(roots[""], "init_weights") else ""
        notes.append(
            f"The first weights come from reset_parameters(){own}, and not from __init__. They "
            "depend on the blocks, and not on the ranks."
        )
    return "; ".join(parts), notes
