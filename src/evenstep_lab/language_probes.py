"""Asks a transformers language model how it behaves, by a few forward passes on some tokens."""

from typing import Any

import torch
from torch.func import functional_call
from torch.nn import functional

_LENGTH = 6


def keeps_documents_apart(model: Any) -> bool:
    """Whether `position_ids` alone give each document of a packed row what it has by itself."""
    first, other, last = _tokens(model, 3)
    places = torch.arange(_LENGTH, device=first.device).repeat(2)[None]
    rows = [torch.cat([each, last], 1) for each in (first, other)]
    outputs = [_call(model, input_ids=row, position_ids=places) for row in rows]
    outputs.append(_call(model, input_ids=last))
    if None in outputs:
        return False
    packed, after_other, alone = (each.logits[0, -_LENGTH:].float() for each in outputs)
    scale = alone.abs().max()
    # Rows of one shape round alike, so the first comparison can be strict.
    rounding = 1e-3 if model.dtype == torch.float32 else 5e-2
    is_unaffected = (packed - after_other).abs().max() <= 1e-5 * scale
    return bool(is_unaffected and (packed - alone).abs().max() <= rounding * scale)


def adds_losses(model: Any) -> bool:
    """Whether its own loss is more than the cross-entropy, as with a router's or a z-loss."""
    (tokens,) = _tokens(model, 1)
    if (output := _call(model, input_ids=tokens, labels=tokens)) is None or output.loss is None:
        return False
    logits = output.logits[0].float()
    # A few decoders expect labels that are shifted already.
    plain = [(logits[:-1], tokens[0, 1:]), (logits, tokens[0])]
    rounding = 1e-6 if model.dtype == torch.float32 else 1e-2
    losses = (functional.cross_entropy(*pair) for pair in plain)
    return not any(torch.isclose(output.loss.float(), each, rounding, 0) for each in losses)


def has_plain_head(model: Any) -> bool:
    """Whether its logits are its head's output for its last hidden state: not scaled or capped."""
    if type(head := model.get_output_embeddings()) is not torch.nn.Linear:
        return False
    (tokens,) = _tokens(model, 1)
    calls = []

    def magnify(_head: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        calls.append((inputs[0], output * 1024))  # so that a cap shows, however high
        return output * 1024

    with head.register_forward_hook(magnify):
        output = _call(model, input_ids=tokens, output_hidden_states=True, logits_to_keep=1)
    if output is None or len(calls) != 1 or not output.hidden_states:
        return False
    hidden, logits = calls[0]
    is_from_the_last = torch.equal(hidden, output.hidden_states[-1][:, -1:])
    return is_from_the_last and torch.equal(logits.float(), output.logits.float())


def _tokens(model: Any, count: int) -> tuple[torch.Tensor, ...]:
    size, generator = model.config.get_text_config().vocab_size, torch.Generator().manual_seed(0)
    drawn = torch.randint(size, (count, _LENGTH), generator=generator, device="cpu")
    return drawn.to(model.device).split(1)


@torch.no_grad()
def _call(model: Any, **inputs: Any) -> Any:
    """None if the model cannot run here, as on the meta device, or does not take these inputs."""
    if model.device.type == "meta":
        return None
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    was_training, generator = model.training, torch.Generator().manual_seed(0)
    # A layer that starts at zero would hide what it does once it is trained.
    woken = {
        name: (0.02 * torch.randn(each.shape, generator=generator, device="cpu")).to(each)
        for name, each in model.named_parameters()
        if not each.flatten()[-64:].any() and not each.any()
    }
    logging.set_verbosity_error()  # its remarks would be about these inputs, and not the run's
    try:
        with torch.random.fork_rng([]):
            return functional_call(model.eval(), woken, (), {**inputs, "use_cache": False})
    except Exception:
        return None
    finally:
        model.train(was_training)
        logging.set_verbosity(verbosity)
