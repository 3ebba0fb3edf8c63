"""`parallel=fsdp`: torch's FSDP2."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from evenstep.distributed.buffers import sync_buffers
from evenstep.distributed.ddp import AveragingReducer, SeveralRanks
from evenstep.distributed.ranks import HOST_TIMEOUT, Ranks
from evenstep.distributed.strategy import NO_CONTEXT, Number, Reducer, T
from evenstep.dtensors import is_dtensor, local, own_rows
from evenstep.modules.blocks import Blocks
from evenstep.modules.first_weights import FirstWeights, is_on_meta
from evenstep.modules.roots import Roots, deep_copy, parameter_names
from evenstep.names import is_under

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


class FSDP(SeveralRanks):
    """Shards a model over `shards` neighbouring ranks, and replicates it over the rest.

    Args:
        half: The type in which weights are all-gathered, if not their own.
        seed: For the first weights of a model on the meta device.
        has_ema: Whether to shard a second model, as `ema_model`.
    """

    is_sharded = passes_are_collective = True

    def __init__(
        self,
        ranks: Ranks,
        *,
        shards: int,
        half: torch.dtype | None,
        seed: int,
        has_ema: bool,
        sync_batchnorm: bool,
    ) -> None:
        super().__init__(ranks, sync_batchnorm)
        self.shards, self.half, self.seed, self.has_ema = shards, half, seed, has_ema
        self.roots: list[Any] = []
        self._reducer: Reducer | None = None

    def place(self, roots: Roots, blocks: Blocks) -> None:
        self.mesh, model = make_mesh(self.ranks, self.shards), roots[""]
        in_model = [name for name in blocks if not is_under(name, ("task",))]
        fill = FirstWeights(model, in_model, self.seed).fill if is_on_meta(model) else None
        for parameter in parameter_names(roots):  # FSDP cannot split channels_last weights
            parameter.data = parameter.data.contiguous()
        if self.has_ema:
            self.ema_model = _copy_on_meta(model)
        self._shard(list(roots.values()), blocks, fill)
        if self.ema_model is not None:
            ema_blocks = {name: self.ema_model.get_submodule(name) for name in in_model}
            self._shard([self.ema_model], ema_blocks).to_empty(device=self.ranks.device)
        for root in self.roots:  # FSDP takes the first module that runs for its root
            with torch.no_grad():
                root(tuple)
            root.reshard()

    def reducer(self, module: nn.Module) -> Reducer:
        """One serves every phase, since FSDP looks at `requires_grad` in each pass."""
        self.find_batch_norms(module)
        self._reducer = self._reducer or self._make_reducer(module)
        return self._reducer

    def _make_reducer(self, module: nn.Module) -> Reducer:
        return ShardedReducer(self, module)

    def writers(self) -> Ranks:
        """Those of the first copy, in a group of their own, since training goes on meanwhile."""
        group: Any = dist.new_group(list(range(self.shards)), HOST_TIMEOUT, "gloo")
        return replace(self.ranks, world_size=self.shards, host_group=group)

    def independently(self) -> AbstractContextManager[None]:
        return self.turns.independently()

    def _shard(
        self, modules: list[nn.Module], blocks: Blocks, fill: Callable[[str], None] | None = None
    ) -> Any:
        """`fill` gives a block its weights just before it is sharded, and then those of ""."""
        root = _Root(modules)
        for name, unit in {**blocks, "": root}.items():
            if fill is not None:
                fill(name)
            # A scalar, such as a temperature, has no rows to share out. Every rank keeps it.
            scalars = {parameter for parameter in unit.parameters() if parameter.ndim == 0}
            for scalar in (each for each in scalars if not each.is_meta):
                scalar.data = scalar.data.to(self.ranks.device)
            unsharded = [p for p in unit.parameters() if not is_dtensor(p) and p not in scalars]
            fully_shard(unit, mesh=self.mesh, mp_policy=self._policy(unit), ignored_params=scalars)
            # The parameter groups still refer to them, and would keep the whole model in memory.
            for parameter in unsharded:
                parameter.data = parameter.new_empty(0)
            self.turns.add(name or "the model", unit, is_block=unit is not root)
        # By default FSDP prefetches in the order of all earlier calls, which validation makes
        # differ between the ranks.
        chain: list[Any] = [*blocks.values(), root]
        for before, unit in itertools.pairwise([chain[0], *chain]):
            unit.set_modules_to_backward_prefetch([before])
        self.roots.append(root)
        return root

    @contextmanager
    def unsharded(self) -> Iterator[None]:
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


class ShardedReducer(AveragingReducer):
    def __init__(self, strategy: FSDP, module: nn.Module) -> None:
        super().__init__(self.without_backward, strategy)
        self.strategy, self.module, self.root = strategy, module, strategy.roots[0]
        self.units: list[Any] = [m for m in self.root.modules() if isinstance(m, FSDPModule)]
        self._left = 0  # of this rank's micro-batches, the one under way included
        self._is_padding = False
        self._parameters: list[nn.Parameter] = []
        self._used: set[int] = set()  # those that this rank's records have given a gradient
        self._watched: set[int] = set()
        for unit in self.units:
            places = [(m, n) for m in _own_modules(unit) for n, _ in m.named_parameters("", False)]
            unit.register_forward_pre_hook(partial(self._watch, len(self._parameters), places))
            self._parameters += [getattr(module, name) for module, name in places]
        self._scalars = list(dict.fromkeys(p for p in self._parameters if p.ndim == 0))
        if FILLS_UNUSED:
            self.root.set_reduce_scatter_unused_params(True)

    def without_backward(self, function: Callable[[], T]) -> T:
        return self.root(partial(self._with_ema, function))

    def start(self, counts: Sequence[int]) -> int:
        self._left = counts[self.ranks.rank]
        sync_buffers(self.module, self.ranks)  # as DDP does
        return super().start(counts)

    def accumulating(self, is_last: bool) -> AbstractContextManager[object]:
        """Every pass reduce-scatters, since a whole gradient is what FSDP is there to avoid."""
        self._is_padding = self._left <= 0
        self._left -= 1
        self.root.set_requires_all_reduce(is_last)
        return NO_CONTEXT

    def finish(self) -> tuple[Number, Number]:
        if scalars := self.trained_scalars():
            gradients = self.take_gradients(scalars)
            dist.all_reduce(gradients)
            self.give_gradients(scalars, gradients / self.divisor)
        self.drop_unused_gradients()
        return super().finish()

    def trained_scalars(self) -> list[nn.Parameter]:
        return [scalar for scalar in self._scalars if scalar.requires_grad]

    @staticmethod
    def take_gradients(scalars: list[nn.Parameter]) -> torch.Tensor:
        gradients = [torch.full_like(p, -0.0) if p.grad is None else p.grad for p in scalars]
        for scalar in scalars:
            scalar.grad = None
        return torch.stack(gradients)

    @staticmethod
    def give_gradients(scalars: list[nn.Parameter], gradients: torch.Tensor) -> None:
        for scalar, gradient in zip(scalars, gradients, strict=True):
            scalar.grad = gradient.to(scalar.dtype, copy=True)

    def _with_ema(self, function: Callable[[], T]) -> T:
        turns, others = self.strategy.turns, self.strategy.roots[1:]
        for root in others:  # a task may use it as a teacher
            turns.hold(root)
        try:
            return function()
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

    def drop_unused_gradients(self) -> None:
        """A parameter that no record used gets no gradient, as on one rank."""
        flags = [float(number in self._used) for number in range(len(self._parameters))]
        self._used.clear()
        votes = self.ranks.all_reduce_max(flags)
        for parameter, is_used in zip(self._parameters, votes, strict=True):
            if not is_used:
                parameter.grad = None


def _copy_on_meta(model: nn.Module) -> nn.Module:
    weights = {p: nn.Parameter(p.detach().to("meta"), False) for p in model.parameters()}
    buffers = {buffer: buffer.to("meta", copy=True) for buffer in model.buffers()}
    return deep_copy(model, "ema_decay", weights | buffers)


def make_mesh(ranks: Ranks, count: int) -> DeviceMesh:
    """From groups made here, since those of `init_device_mesh` would have torch's own timeout."""
    kind, world = ranks.device.type, dist.group.WORLD
    assert world is not None
    if count == ranks.world_size:
        return DeviceMesh.from_group(world, kind, mesh_dim_names=("shard",))
    grid, groups = torch.arange(ranks.world_size).view(-1, count), [*ranks.groups(count)][::-1]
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
