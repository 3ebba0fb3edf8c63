"""Sharpness-aware minimization (Foret et al., 2021), as a `train_step`."""

import torch

from evenstep.errors import require_at_least
from evenstep.training import Step


class SAM:
    """Steps with the gradient of a nearby point, where the batch's loss is highest.

    Args:
        rho: How far away that point is.
    """

    def __init__(self, rho: float = 0.05) -> None:
        require_at_least("train_step.rho", rho, 0)
        self.rho = rho

    def __call__(self, step: Step) -> None:
        step.backward()
        gradients = {p: p.grad for p in step.parameters if p.grad is not None}
        norm = torch.nn.utils.get_total_norm(gradients.values())
        # A copy, since adding and taking away again would round.
        weights = {parameter: parameter.detach().clone() for parameter in gradients}
        with torch.no_grad():
            for parameter, gradient in gradients.items():
                parameter.add_(gradient * (self.rho / (norm + 1e-12)))
        step.backward()
        with torch.no_grad():
            for parameter, weight in weights.items():
                parameter.copy_(weight)
        step.optimize()
