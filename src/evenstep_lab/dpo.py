"""Direct preference optimization (Rafailov et al., 2023), on `dataset=preferences`."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from evenstep.errors import UserError

from evenstep_lab.chunked_loss import token_losses
from evenstep_lab.huggingface import check_length, last_hidden_states, plain_head
from evenstep_lab.tasks import IGNORED


class DPO(nn.Module):
    """Makes each chosen answer likelier than the rejected one, relative to a reference.

    Args:
        start_model: The reference. The engine gives it: the model as the run starts, frozen.
        beta: The higher, the nearer the model stays to the reference.
    """

    def __init__(self, start_model: nn.Module, beta: float = 0.1) -> None:
        super().__init__()
        if beta <= 0:
            raise UserError(f"task.beta={beta}, but it must be above 0.")
        self.start_model, self.beta = start_model, beta

    def loss(self, model: nn.Module, batch: Any) -> tuple[torch.Tensor, int, dict[str, Any]]:
        chosen, rejected = (self._rewards(model, batch[side]) for side in ("chosen", "rejected"))
        sums = {
            "accuracy": (chosen > rejected).sum(),
            "margin": (chosen - rejected).sum(),
            "chosen_reward": chosen.sum(),
            "rejected_reward": rejected.sum(),
        }
        return -functional.logsigmoid(chosen - rejected).sum(), len(chosen), sums

    def _rewards(self, model: nn.Module, texts: Any) -> torch.Tensor:
        with torch.no_grad():
            reference = log_likelihoods(self.start_model, texts)
        return self.beta * (log_likelihoods(model, texts) - reference)


def log_likelihoods(model: nn.Module, texts: Any) -> torch.Tensor:
    """Of each text's labelled tokens."""
    ids, targets = texts["input_ids"], texts["labels"][:, 1:]
    check_length(model, ids.shape[1])
    is_labelled = targets != IGNORED
    if head := plain_head(model, ids.numel()):
        hidden = last_hidden_states(model, texts)[:, :-1]
        losses = token_losses(hidden[is_labelled], head, targets[is_labelled])
    else:
        logits = model(
            input_ids=ids, attention_mask=texts["attention_mask"], use_cache=False
        ).logits
        losses = functional.cross_entropy(
            logits[:, :-1][is_labelled].float(), targets[is_labelled], reduction="none"
        )
    return -losses.new_zeros(targets.shape).masked_scatter(is_labelled, losses).sum(1)
