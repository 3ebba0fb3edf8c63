"""The `parallel` keys, and the blocks: the modules that are sharded or recomputed one by one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from torch import nn

from evenstep.errors import UserError, nearest, require_at_least
from evenstep.names import is_under

Blocks = dict[str, nn.Module]  # by name, in the model's order. None is inside another


@dataclass(frozen=True)
class ParallelConfig:
    kind: Literal["ddp", "fsdp"] = "ddp"
    blocks: str | list[str] | None = None
    min_block_size: int = 1_000_000
    activation_checkpointing: bool = False
    shard_ranks: int | None = None
    half_weights: bool = False
    meta_init: bool = False

    def __post_init__(self) -> None:
        require_at_least("parallel.min_block_size", self.min_block_size, 1)
        if self.shard_ranks is not None:
            require_at_least("parallel.shard_ranks", self.shard_ranks, 2)

    def shards(self, world_size: int, local_size: int) -> int:
        """Into how many slices the weights are cut. With 1, FSDP is not used."""
        if self.kind != "fsdp" or world_size == 1:
            return 1
        count = min(self.shard_ranks or (local_size if local_size > 1 else world_size), world_size)
        if world_size % count:
            raise UserError(
                f"parallel.shard_ranks={count} does not divide the {world_size} ranks.\n"
                f"Set it to {world_size}, or to a divisor."
            )
        return count


def find_blocks(roots: dict[str, nn.Module], config: ParallelConfig) -> Blocks:
    """A module that shares a weight with one outside it is no block."""
    names: dict[nn.Parameter, list[str]] = {}
    for prefix, root in roots.items():
        for name, parameter in root.named_parameters(prefix, remove_duplicate=False):
            names.setdefault(parameter, []).append(name)
    classes = [config.blocks] if isinstance(config.blocks, str) else config.blocks

    def is_block(name: str, module: nn.Module, parent: nn.Module) -> bool:
        own = list(module.parameters())
        if not own or not all(is_under(each, (name,)) for p in own for each in names[p]):
            return False
        if isinstance(module, nn.ModuleList | nn.ModuleDict):  # they are never called
            return False
        if classes is not None:
            return type(module).__name__ in classes
        # Only these parents are sure to call a child, rather than use its weights themselves.
        is_repeated = isinstance(parent, nn.ModuleList | nn.Sequential)
        return is_repeated and _size(module) >= config.min_block_size

    def inside(prefix: str, parent: nn.Module, total: int) -> Iterator[tuple[str, nn.Module]]:
        for child, module in parent.named_children():
            name = f"{prefix}.{child}".lstrip(".")
            found = list(inside(name, module, total))
            # A stage that holds much of the model gives way to several blocks of its own.
            is_stage = (
                classes is None
                and _size(module) > total / 4
                and sum(next(each.children(), None) is not None for _, each in found) > 1
            )
            yield from (
                [(name, module)] if is_block(name, module, parent) and not is_stage else found
            )

    blocks = {
        name: each
        for prefix, root in roots.items()
        for name, each in inside(prefix, root, _size(root))
    }
    known = {type(each).__name__ for root in roots.values() for each in root.modules()}
    for name in set(classes or ()) - known:
        raise UserError(
            f"parallel.blocks names {name}, which is no class in the model.\n{nearest(name, known)}"
        )
    return blocks


def _size(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())
