"""`parallel=fsdp`: torch's FSDP2, behind the interface that DDP has here."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from evenstep.distributed.blocks import Blocks
from evenstep.distributed.buffers import sync_buffers
from evenstep.distributed.dtensors import local, own_rows
from evenstep.distributed.parallel import Number, Parallel, start_sum
from evenstep.distributed.ranks import Ranks
from evenstep.distributed.turns import Turns

# Whether a parameter that only some ranks use is summed right. Older releases of torch lack it.
FILLS_UNUSED = hasattr(FSDPModule, "set_reduce_scatter_unused_params")


class _Root(nn.Module):
    """Holds the weights that are in no block. They stay whole while `function` runs, so that a
    task may call any part of the model."""

    def __init__(self, modules: list[nn.Module]) -> None:
        super().__init__()
        self.inside = nn.ModuleList(modules)

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


class Sharding:
    """Shards models over `count` neighbouring ranks, and replicates them over the rest."""

    def __init__(self, ranks: Ranks, count: int, half: torch.dtype | None) -> None:
        self.ranks, self.half, self.turns = ranks, half, Turns(ranks)
        self.mesh = _mesh(ranks, count)
        self.roots: list[Any] = []

    def shard(
        self, modules: list[nn.Module], blocks: Blocks, fill: Callable[[str], None] | None = None
    ) -> Any:
        """`fill` gives a block its weights just before it is sharded, and then those of ""."""
        root = _Root(modules)
        for name, unit in {**blocks, "": root}.items():
            if fill is not None:
                fill(name)
            fully_shard(unit, mesh=self.mesh, mp_policy=self._policy(unit))
            self.turns.add(name or "the model", unit, is_block=unit is not root)
        # By default FSDP prefetches in the order of all earlier calls, which validation makes
        # differ between the ranks.
        chain: list[Any] = [*blocks.values(), root]
        for before, unit in itertools.pairwise([chain[0], *chain]):
            unit.set_modules_to_backward_prefetch([before])
        self.roots.append(root)
        return root

    def start(self) -> None:
        """FSDP takes the first module that runs for its root, so run the roots."""
        for root in self.roots:
            with torch.no_grad():
                root(tuple)
            root.reshard()

    def for_training(self, module: nn.Module, spare: Callable[[], Any]) -> Parallel:
        return FullySharded(self, module, spare)

    @contextmanager
    def runnable(self) -> Iterator[None]:
        """Inside, the models can be called outside a training step."""
        roots = [root for root in self.roots if root not in self.turns.held]
        sharded = [dict(root.named_parameters()) for root in roots]
        for root in roots:
            self.turns.hold(root)
        try:
            yield
        finally:
            for root, slices in zip(roots, sharded, strict=True):
                _keep_changes(dict(root.named_parameters()), slices)
                self.turns.held.remove(root)
                root.reshard()

    def _policy(self, unit: nn.Module) -> MixedPrecisionPolicy:
        """BatchNorm needs its weights in the type of its statistics."""
        has_statistics = any(hasattr(each, "running_mean") for each in _own_modules(unit))
        if self.half is None or has_statistics:
            return MixedPrecisionPolicy()
        return MixedPrecisionPolicy(self.half, torch.float32, cast_forward_inputs=False)


class FullySharded(Parallel):
    """Each pass is a collective, so a rank with fewer micro-batches repeats one with weight 0."""

    def __init__(self, sharding: Sharding, module: nn.Module, spare: Callable[[], Any]) -> None:
        """`module` computes the loss. `spare` loads a micro-batch for a rank that has had none."""
        self.sharding, self.module, self.spare = sharding, module, spare
        self.ranks, self.root = sharding.ranks, sharding.roots[0]
        self.forward = self._forward
        self._latest: list[Any] = []
        self._is_padding = False
        self._parameters: list[nn.Parameter] = []
        self._used: set[int] = set()  # those that this rank's records have given a gradient
        self._watched: set[int] = set()
        for unit in filter(lambda each: isinstance(each, FSDPModule), self.root.modules()):
            places = [(m, n) for m in _own_modules(unit) for n, _ in m.named_parameters("", False)]
            unit.register_forward_pre_hook(partial(self._watch, len(self._parameters), places))
            self._parameters += [getattr(module, name) for module, name in places]
        if FILLS_UNUSED:
            self.root.set_reduce_scatter_unused_params(True)

    def start_step(self, count: int) -> int:
        sync_buffers(self.module, self.ranks)  # as DDP does
        return int(self.ranks.all_reduce_max([count])[0])

    def gradient_sync(self, enabled: bool) -> AbstractContextManager[object]:
        """Every pass reduce-scatters, since a whole gradient is what FSDP is there to avoid."""
        self.root.set_requires_all_reduce(enabled)
        return nullcontext()

    def start_sum(self, loss: Number, weight: Number) -> Callable[[], tuple[Number, Number]]:
        wait = start_sum(loss, weight, self.ranks.device)

        def finish() -> tuple[Number, Number]:
            self._drop_unused_gradients()
            return wait()

        return finish

    def _forward(self, batches: list[Any], phase: str | None) -> Any:
        self._is_padding = not batches
        self._latest = batches or self._latest or [self.spare()]
        with self.sharding.turns.in_lockstep(phase):
            loss, weight, sums = self.root(partial(self._loss, phase))
        return (loss * 0, 0, {}) if self._is_padding else (loss, weight, sums)

    def _loss(self, phase: str | None) -> Any:
        turns, others = self.sharding.turns, self.sharding.roots[1:]
        for root in others:  # the EMA, which a task may use as a teacher
            turns.hold(root)
        try:
            return self.module(self._latest, phase)
        finally:
            for root in others:
                turns.held.remove(root)
                root.reshard()

    @torch.compiler.disable
    def _watch(self, first: int, places: list[tuple[nn.Module, str]], *_: Any) -> None:
        """Runs while a unit's parameters are the whole ones, which FSDP keeps for the run."""
        for number, (module, name) in enumerate(places, first):
            if number not in self._watched and (parameter := getattr(module, name)).requires_grad:
                parameter.register_post_accumulate_grad_hook(partial(self._mark, number))
                self._watched.add(number)

    def _mark(self, number: int, _parameter: torch.Tensor) -> None:
        if not self._is_padding:
            self._used.add(number)

    def _drop_unused_gradients(self) -> None:
        """A parameter that no record used gets no gradient, as on one rank."""
        flags = [float(number in self._used) for number in range(len(self._parameters))]
        self._used.clear()
        votes = self.ranks.all_reduce_max(flags)
        for parameter, is_used in zip(self._parameters, votes, strict=True):
            if not is_used:
                parameter.grad = None


def _mesh(ranks: Ranks, count: int) -> DeviceMesh:
    """From groups made here, since those of `init_device_mesh` would have torch's own timeout."""
    kind, world = ranks.device.type, dist.group.WORLD
    assert world is not None
    if count == ranks.world_size:
        return DeviceMesh.from_group(world, kind, mesh_dim_names=("shard",))
    grid = torch.arange(ranks.world_size).view(-1, count)
    groups: list[Any] = [
        dist.new_subgroups_by_enumeration(rows.tolist(), ranks.timeout)[0]
        for rows in (grid.T, grid)
    ]
    return DeviceMesh.from_group(groups, kind, grid, mesh_dim_names=("replicate", "shard"))


def _own_modules(unit: nn.Module) -> Iterator[nn.Module]:
    """Without those inside another unit."""
    yield unit
    for child in unit.children():
        if not isinstance(child, FSDPModule):
            yield from _own_modules(child)


def _keep_changes(gathered: dict[str, nn.Parameter], slices: dict[str, nn.Parameter]) -> None:
    """What a hook did to a whole weight would otherwise be lost with it."""
    for name, parameter in gathered.items():
        if parameter is not (own := slices[name]):
            rows, kept = own_rows(parameter.detach(), own), local(own)
            kept.copy_(torch.where(rows == kept.to(rows.dtype), kept, rows))
            own.requires_grad = parameter.requires_grad
