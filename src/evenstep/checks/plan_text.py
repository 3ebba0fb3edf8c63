"""The plan as the head of a run prints it."""

from typing import Any

from evenstep.reports.tables import printable


def plan_text(plan: dict[str, Any], peak_lr: float) -> str:
    def count(number: int | None) -> str:
        return "an unknown number of" if number is None else f"{number:,}"

    def event(event: dict[str, Any]) -> str:
        *first, fourth = event["first_steps"]
        steps = [*map(count, first), "..."] if fourth < total else list(map(count, first))
        every = "at the end" if event["every"] == "never" else f"every {event['every']}"
        return f"{every}: step {', '.join([*steps, count(total)])}"

    total, epoch = plan["total_steps"], plan["records_per_epoch"]
    data = f"{count(plan['dataset_size'])} training records"
    data += f", {count(plan['val_size'])} for validation" if plan["has_val"] else ""
    data += "".join(f", {count(size)} for val/{name}" for name, size in plan["extra_val"].items())
    data += f", {len(plan['classes']):,} classes" if plan["classes"] else ""
    scales = [
        f"{name} x{scale:g}" if scale else f"{name} frozen"
        for name, scale in plan["lr_scale"].items()
    ]
    optimizers = plan["optimizers"]
    has_several = list(optimizers) != ["optimizer"]
    peak = "each optimizer's rate" if has_several else f"{peak_lr:g}"
    passes = plan["passes_by_part"] or ({"the data": plan["passes"]} if plan["passes"] else {})
    shares = dict.fromkeys(map(_share, plan["micro_batches"]))
    warmup = f", after {plan['warmup_steps']:,} warm-up step(s)" if plan["warmup_steps"] else ""
    decay = f", and decays from step {plan['decay_start']:,}" if plan["decay_start"] else ""
    rows = {
        "data": data,
        "classes": _some(plan["classes"] or []),
        "sampler": ", ".join(
            [plan["sampler"], *(f"{n:,.2f} passes over {name}" for name, n in passes.items())]
        ),
        "loader": plan["loader"],
        "model": f"{plan['model']}, {plan['parameters']:,} parameters"
        + (f", {plan['trainable']:,} trainable" if plan["trainable"] < plan["parameters"] else ""),
        "optimizers": "; ".join(map(_optimizer, optimizers.items())) if has_several else "",
        "phases": ", then ".join(plan["phases"]),
        "step": plan["train_step"],
        "callbacks": ", ".join(plan["callbacks"]),
        "eval mode": _some([name or "the whole model" for name in plan["held_in_eval"]]),
        "epoch": f"{epoch:,} records ({plan['schedule']}, last_batch={plan['last_batch']})"
        if epoch
        else "none (by_batches)",
        "length": f"{plan['length']}: {total:,} steps, {plan['total_records']:,} records"
        + (
            f", {plan['total_records'] * per:,} tokens"
            if (per := plan["tokens_per_record"])
            else ""
        ),
        "batch": f"{plan['batch_size']:,} records: {' or '.join(shares)} per rank, "
        f"on {plan['world_size']} {plan['device']} rank(s)",
        "compute": plan["total_flops"]
        and f"about {plan['flops_per_step']:.2e} FLOPs a step, {plan['total_flops']:.2e} in all",
        "parallel": plan["parallel"],
        "ramp": ", ".join(f"{size:,} from step {step:,}" for step, size in plan["batch_ramp"]),
        "lr": f"peaks at {peak}{warmup}{decay}" + (f"; {_some(scales)}" if scales else ""),
        "best": _best(plan["best"]) if plan["best"] else "",
        **{name: event(plan[name]) for name in ("validate", "checkpoint", "log") if plan[name]},
        "mirror": plan["remote"],
        "accepted": ", ".join(plan["accept"]),
    }
    lines = ["Plan", *(f"  {name:<11}{text}" for name, text in rows.items() if text)]
    lines += [f"Note: {note}" for note in plan["notes"]]
    return "\n".join(lines + [f"Warning: {warning}" for warning in plan["warnings"]])


def _some(names: list[str], most: int = 12) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return printable(", ".join(names[:most])) + more


def _optimizer(named: tuple[str, dict[str, Any]]) -> str:
    name, own = named
    every = f", every {own['every']} steps" if own["every"] > 1 else ""
    return f"{name}: {own['kind']} at {own['lr']:g} on {own['parameters']:,} parameters{every}"


def _best(best: dict[str, Any]) -> str:
    return f"the {'lowest' if best['mode'] == 'min' else 'highest'} {best['metric']}"


def _share(micro_batches: list[int]) -> str:
    several = f" (in {len(micro_batches)} micro-batches)" if len(micro_batches) > 1 else ""
    return f"{sum(micro_batches):,}{several}"
