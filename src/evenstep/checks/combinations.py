"""The features that are refused together. `docs/refused.md` is made from this table."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import nn

from evenstep.config.instantiate import target_of
from evenstep.config.settings import Settings
from evenstep.errors import UserError
from evenstep.modules.modes import changed_by_mode
from evenstep.modules.roots import sparse_embeddings
from evenstep.training.optimization import needs_closure


class Feature(NamedTuple):
    name: str
    # Of the settings, and of the model and a task that is a module, once they are built.
    is_used: Callable[[Settings, Sequence[nn.Module]], object]


def _key(name: str) -> Feature:
    return Feature(f"{name}=true", lambda settings, _: getattr(settings, name))


def _layer(name: str, fits: Callable[[nn.Module], object]) -> Feature:
    return Feature(name, lambda _, roots: any(fits(m) for root in roots for m in root.modules()))


def _optimizer(name: str, fits: Callable[[object, dict[str, object]], object]) -> Feature:
    def is_used(settings: Settings, _roots: Sequence[nn.Module]) -> bool:
        specs = settings.optimizer_specs.values()
        return any(fits(target_of(spec.node, spec.key), spec.node) for spec in specs)

    return Feature(name, is_used)


def _with_ema(name: str, fits: Callable[[nn.Module], object]) -> Feature:
    return Feature(name, lambda settings, roots: settings.ema_decay and roots and fits(roots[0]))


def _has_other_weights(model: nn.Module) -> bool:
    return any(p.dtype not in (torch.float32, torch.float64) for p in model.parameters())


def _cannot_skip_parameters(settings: Settings, _roots: Sequence[nn.Module]) -> bool:
    if not settings.find_unused_parameters:
        return False
    from evenstep.distributed.fsdp import FILLS_UNUSED  # which takes a second to import

    return not FILLS_UNUSED


_EXACT = _key("exact")
_FSDP = Feature("parallel=fsdp", lambda settings, _: settings.parallel.kind == "fsdp")
_EXACT_FSDP = Feature(
    "exact=true under parallel=fsdp",
    lambda settings, _: settings.exact and settings.parallel.kind == "fsdp",
)
_TUNING = Feature(
    "compile_mode=max-autotune",
    lambda settings, _: settings.compile and "autotune" in str(settings.compile_mode),
)
_OLD_COMPILER = Feature(
    "compile=true before torch 2.10",
    lambda settings, _: settings.compile and torch.__version__ < "2.10",
)
_HALF_WEIGHTS = Feature(
    "parallel.half_weights=true", lambda settings, _: settings.parallel.half_weights
)
_TRAIN_STEP = Feature("a train_step", lambda settings, _: settings.train_step)
_LANES = Feature("dataset.lanes", lambda settings, _: settings.dataset.lanes)
_NOT_ELEMENTWISE = _optimizer(
    "an optimizer that is fused, Muon, Adafactor or not torch's",
    lambda kind, node: (
        node.get("fused")
        or not getattr(kind, "__module__", "").startswith("torch.optim")
        or getattr(kind, "__name__", "") in ("Muon", "Adafactor")
    ),
)
_SPARSE = Feature(
    "an embedding with sparse=True", lambda _, roots: any(map(sparse_embeddings, roots))
)
_MAX_NORM = _layer(
    "an embedding with max_norm",
    lambda module: isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm,
)
_SYNCED_LAYER = _layer("a SyncBatchNorm", lambda module: isinstance(module, nn.SyncBatchNorm))
_CLOSURE = _optimizer("an optimizer that needs a closure", lambda kind, _: needs_closure(kind))
_FUSED_SGD = _optimizer(
    "SGD with fused=true", lambda k, node: k is torch.optim.SGD and node.get("fused")
)
_UNUSED = Feature("find_unused_parameters=true in an older torch", _cannot_skip_parameters)
_EMA_AND_MODES = _with_ema(
    "ema_decay and layers that change their weights in eval()", changed_by_mode
)
_EMA_AND_TYPES = _with_ema("ema_decay and weights that are not fp32", _has_other_weights)

REFUSED = [
    (_EXACT, _TUNING, "Each rank would tune kernels of its own"),
    (_EXACT, _OLD_COMPILER, "Its compiler has no deterministic mode"),
    (_EXACT, _key("sync_batchnorm"), "Its statistics would follow the ranks"),
    (_EXACT, _SYNCED_LAYER, "Its statistics would follow the ranks"),
    (_EXACT, _SPARSE, "Sparse gradients cannot be summed in a fixed order"),
    (_EXACT, _MAX_NORM, "It edits its weight on one rank only"),
    (_EXACT_FSDP, _key("compile"), "One rank would compile other graphs than several do"),
    (_EXACT_FSDP, _HALF_WEIGHTS, "One rank does not gather its weights, and would keep their type"),
    (_EXACT_FSDP, _NOT_ELEMENTWISE, "It would round by how the weights are sharded"),
    (_EXACT_FSDP, _TRAIN_STEP, "Its norms would round by how the weights are sharded"),
    (_EXACT_FSDP, _LANES, "The micro-batches are dealt in turn, and a lane stays with one rank"),
    (_FSDP, _key("channels_last"), "FSDP cannot split weights of that layout"),
    (_FSDP, _UNUSED, "It would sum the gradient of such a parameter wrongly"),
    (_FSDP, _SPARSE, "FSDP cannot reduce sparse gradients"),
    (_FSDP, _FUSED_SGD, "torch has no fused SGD for sharded weights"),
    (_FSDP, _CLOSURE, "L-BFGS needs all the weights as one vector"),
    (_FSDP, _EMA_AND_MODES, "The average is a second sharded model, which stays in eval mode"),
    (_FSDP, _EMA_AND_TYPES, "The average would be kept in their type, and round to nothing"),
]


def check_combinations(settings: Settings, roots: Sequence[nn.Module] = ()) -> None:
    """Without `roots`, it checks what the config alone shows."""
    for first, second, reason in REFUSED:
        if first.is_used(settings, roots) and second.is_used(settings, roots):
            raise UserError(
                f"{first.name} cannot be combined with {second.name}. {reason}.\n"
                "Turn either off, in the experiment's file or with an override."
            )
