"""Fits an optimizer's saved state to other groups, or to other hyperparameters."""

from typing import Any

import torch

from evenstep.checkpoints.state import Layout

State = dict[str, Any]


def regrouped(saved: State, old: Layout, new: Layout, fresh: State) -> State:
    """Gives each parameter its own saved state, by name. `fresh` is the new optimizer's state."""
    if [len(group["params"]) for group in saved["param_groups"]] != list(map(len, old)):
        return saved  # the optimizer made groups of its own, which have not changed
    found = {
        name: (number, group)
        for names, group in zip(old, saved["param_groups"], strict=True)
        for name, number in zip(names, group["params"], strict=True)
    }
    state = {key: value for key, value in saved["state"].items() if not isinstance(key, int)}
    groups = []
    for names, group in zip(new, fresh["param_groups"], strict=True):
        known = [
            (n, *found[name])
            for name, n in zip(names, group["params"], strict=True)
            if name in found
        ]
        state |= {n: saved["state"][was] for n, was, _ in known if was in saved["state"]}
        configured = {key: group[key] for key in ("params", "weight_decay") if key in group}
        groups.append((known[0][2] if known else group) | configured)
    return saved | {"state": state, "param_groups": groups}


def with_new_hyperparameters(
    saved: State, before: torch.optim.Optimizer, now: torch.optim.Optimizer
) -> State:
    """For a fork. Both optimizers are newly made: from the parent's config, and from the fork's.

    Groups mix hyperparameters with state, such as a step count. Only what differs between the two
    new optimizers is the user's doing.
    """
    changed = {
        key: value
        for old, new in zip(before.param_groups, now.param_groups, strict=True)
        for key, value in new.items()
        if key != "params" and repr(value) != repr(old.get(key))
    }
    aligned = len(saved["param_groups"]) == len(now.param_groups)
    groups = [
        group | {key: now.param_groups[n][key] if aligned else changed[key] for key in changed}
        for n, group in enumerate(saved["param_groups"])
    ]
    return saved | {"param_groups": groups}
