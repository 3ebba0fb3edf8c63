"""Layer-wise learning-rate decay: the nearer to the input, the lower the rate."""

from collections.abc import Iterator

from torch import nn

from evenstep.errors import UserError, nearest
from evenstep.names import is_under


def layer_scales(
    model: nn.Module, decay: float | None, layers: list[str] | None
) -> tuple[dict[nn.Parameter, float], list[str]]:
    """Each parameter's multiple of the rate, and a note for the plan.

    What the model defines before its first layer is one more layer, and so is what follows its
    last, which keeps the full rate. What lies between two layers goes with the earlier one.
    """
    if decay is None:
        return {}, []
    if not 0 < decay <= 1:
        raise UserError(f"param_groups.layer_decay={decay}, but it must be above 0 and at most 1.")
    if not (layers := layers or list(_repeated_blocks(model, ""))):
        raise UserError(
            "param_groups.layer_decay finds no list of repeated blocks in the model.\n"
            "Name its layers from the input on: 'param_groups.layers=[conv1,conv2]'"
        )
    named = dict(model.named_parameters())
    for layer in layers:
        if not any(is_under(name, (layer,)) for name in named):
            known = [name for name, _ in model.named_modules()]
            raise UserError(
                f"param_groups.layers has {layer}, which has no parameters.\n"
                + nearest(layer, known)
            )
    scales, depth = {}, 0
    for name, parameter in named.items():
        inside = [n for n, layer in enumerate(layers, 1) if is_under(name, (layer,))]
        depth = inside[0] if inside else depth + (depth == len(layers))
        scales[parameter] = decay ** (len(layers) + 1 - depth)
    ends = [min(named, key=lambda n: scales[named[n]]), max(named, key=lambda n: scales[named[n]])]
    low, high = (f"x{scales[named[name]]:.3g} for {name}" for name in ends)
    return scales, [
        f"layer_decay takes {len(layers)} layers, {layers[0]} to {layers[-1]}: the rate goes from "
        f"{low} to {high}. param_groups.layers names others."
    ]


def _repeated_blocks(module: nn.Module, prefix: str) -> Iterator[str]:
    """The members of the outermost lists that hold blocks of one class."""
    children = {name: each for name, each in module.named_children() if list(each.parameters())}
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    if is_list and len(children) > 1 and len(set(map(type, children.values()))) == 1:
        yield from (f"{prefix}{name}" for name in children)
        return
    for name, child in children.items():
        yield from _repeated_blocks(child, f"{prefix}{name}.")
