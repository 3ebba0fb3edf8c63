"""Makes the `lr` group's curve: one of ours, any callable, or one of torch's schedulers."""

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from evenstep.clock import Plan, Plateau
from evenstep.clock.durations import parse_duration
from evenstep.clock.lr import Curve
from evenstep.clock.plan import make_event
from evenstep.clock.schedulers import TorchScheduler
from evenstep.config.instantiate import check_arguments, instantiate, target_of
from evenstep.config.trees import Config
from evenstep.config.typecheck import parameters_of


def make_curve(node: Config, plan: Plan, peak_lr: float) -> Curve:
    target = target_of(node, "lr")
    if target is ReduceLROnPlateau:
        check_arguments(node, "lr", ["optimizer"])
        curve = Plateau(plan)
        curve.options = {key: value for key, value in node.items() if not key.startswith("_")}
        curve.peak_lr = peak_lr
        return curve
    if not is_torch_scheduler(node):
        return instantiate(node, "lr", {"plan": lambda: plan})
    node = {key: value for key, value in node.items() if key != "_partial_"}
    every = parse_duration("lr.every", node.pop("every", "1batch"))
    event = make_event(every, plan.ruler, plan.total_steps)
    count = event.count_until(plan.total_steps - 1) + 1
    offers = {"T_max": lambda: count, "max_lr": lambda: peak_lr}
    if "epochs" not in node:
        offers["total_steps"] = lambda: count
    return TorchScheduler(
        lambda optimizer: instantiate(node, "lr", {**offers, "optimizer": lambda: optimizer}),
        peak_lr,
        event,
    )


def is_torch_scheduler(node: Config) -> bool:
    """Also a function that makes one, such as transformers' `get_cosine_schedule_with_warmup`."""
    target = target_of(node, "lr")
    if isinstance(target, type):
        return issubclass(target, LRScheduler)
    return "optimizer" in (parameters_of(target) or ()) and "optimizer" not in node
