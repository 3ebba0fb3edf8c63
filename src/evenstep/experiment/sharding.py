"""What `parallel` does to a model: the checks and the plan's text, and then the sharding."""

from collections import Counter
from contextlib import closing, suppress
from typing import Any

import torch
from torch import nn

from evenstep.config.instantiate import target_of
from evenstep.distributed.blocks import Blocks, find_blocks
from evenstep.errors import UserError
from evenstep.experiment.factory import Factory
from evenstep.experiment.trial import first_records
from evenstep.names import is_under
from evenstep.training.first_weights import FirstWeights, is_on_meta
from evenstep.training.learner import Sharded
from evenstep.training.modes import changed_by_mode
from evenstep.training.modules import Roots, deep_copy, parameter_names, sparse_embeddings
from evenstep.training.pipeline import Pipeline
from evenstep.training.step_config import HALF_TYPES


def blocks_of(roots: Roots, factory: Factory) -> Blocks:
    """Empty for a run that has no use for them."""
    config = factory.settings.parallel
    if config.kind == "ddp" and not (config.activation_checkpointing or config.meta_init):
        return {}
    blocks = find_blocks(roots, config)
    if config.activation_checkpointing and not blocks:
        raise UserError(
            "parallel.activation_checkpointing=true finds no block to recompute.\n"
            "Name their class with parallel.blocks, or lower parallel.min_block_size."
        )
    return blocks


def shard(roots: Roots, blocks: Blocks, factory: Factory, pipeline: Pipeline) -> Sharded:
    """Every rank must call it together."""
    from evenstep.distributed.fsdp import Sharding  # FSDP takes a second to import

    settings, model, twin = factory.settings, roots[""], None
    half = HALF_TYPES.get(settings.precision) if settings.parallel.half_weights else None
    sharding = Sharding(factory.ranks, factory.shards, half)
    in_model = [name for name in blocks if not is_under(name, ("task",))]
    first = FirstWeights(model, in_model, settings.seed) if is_on_meta(model) else None
    for parameter in parameter_names(roots):  # FSDP cannot split channels_last weights
        parameter.data = parameter.data.contiguous()
    if settings.ema_decay is not None:
        empty = {each: nn.Parameter(each.detach().to("meta"), False) for each in model.parameters()}
        twin = deep_copy(
            model, "ema_decay", empty | {b: b.to("meta", copy=True) for b in model.buffers()}
        )
    sharding.shard(list(roots.values()), blocks, None if first is None else first.fill)
    if twin is not None:
        root = sharding.shard([twin], {name: twin.get_submodule(name) for name in in_model})
        root.to_empty(device=factory.ranks.device)
    sharding.start()

    def spare_batch() -> Any:
        with closing(factory.loader(pipeline.feed)) as loader:
            return next(iter(loader.batches([first_records(pipeline)])))[1]

    return Sharded(sharding, twin, spare_batch)


def check_can_shard(roots: Roots, blocks: Blocks, factory: Factory) -> None:
    settings, model = factory.settings, roots[""]
    if is_on_meta(model):  # one block of each kind shows what the rest would
        in_model = {n: each for n, each in blocks.items() if not is_under(n, ("task",))}
        first = FirstWeights(model, in_model, settings.seed)
        for name in ("", *{type(each): name for name, each in in_model.items()}.values()):
            first.draw(name)
    if settings.parallel.kind != "fsdp":
        return
    from evenstep.distributed.fsdp import FILLS_UNUSED

    has_ema = settings.ema_decay is not None
    obstacles = {
        "exact=true": settings.exact,
        "channels_last=true": settings.channels_last,
        "find_unused_parameters=true in this release of torch": settings.find_unused_parameters
        and not FILLS_UNUSED,
        "an embedding with sparse=True": any(map(sparse_embeddings, roots.values())),
        "ema_decay and layers that change in eval()": has_ema and changed_by_mode(model),
        "ema_decay and weights that are not fp32": has_ema
        and any(each.dtype not in (torch.float32, torch.float64) for each in model.parameters()),
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise UserError(
            f"parallel=fsdp cannot be combined with {obstacle}.\nTurn either off, in the "
            "experiment's file or with an override."
        )
    _check_parameters(roots, blocks)
    _check_optimizers(factory)


def _check_parameters(roots: Roots, blocks: Blocks) -> None:
    dtypes: dict[str, torch.dtype] = {}
    for parameter, (name, *_) in parameter_names(roots).items():
        if parameter.ndim == 0:
            raise UserError(
                f"parallel=fsdp cannot shard {name}, which has no dimension.\n"
                "Give it the shape (1,), as in nn.Parameter(torch.ones(1))."
            )
        block = next((each for each in blocks if is_under(name, (each,))), "")
        if parameter.requires_grad and dtypes.setdefault(block, parameter.dtype) != parameter.dtype:
            raise UserError(
                f"parallel=fsdp needs one type for a block's trained weights, but {name} is "
                f"{parameter.dtype} beside {dtypes[block]}.\nKeep them in fp32, and set precision."
            )


def _check_optimizers(factory: Factory) -> None:
    """A step on one small weight shows whether the state can be sharded as the weights are."""
    for spec in factory.optimizer_specs().values():
        if spec.node.get("fused") and target_of(spec.node, spec.key) is torch.optim.SGD:
            raise UserError(
                f"parallel=fsdp cannot be combined with {spec.key}.fused=true, since torch has no "
                "fused SGD for sharded weights.\nLeave the key out."
            )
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
    if config.meta_init:
        own = " and then init_weights()" if hasattr(roots[""], "init_weights") else ""
        notes.append(
            f"The first weights come from reset_parameters(){own}, and not from __init__. They "
            "depend on the blocks, and not on the ranks."
        )
    return "; ".join(parts), notes
