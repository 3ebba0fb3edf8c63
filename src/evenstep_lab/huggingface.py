"""transformers' models, with LoRA through peft, and their tasks."""

from importlib.util import find_spec
from typing import Any, Literal

import torch
from torch import nn
from torch.nn import functional

from evenstep.errors import UserError, missing_extra, nearest
from evenstep.sources import load_tokenizer
from evenstep.training import Context

from evenstep_lab.tasks import IGNORED, Classification


def transformers_model(
    name: str,
    head: Literal["causal_lm", "classification"] = "causal_lm",
    num_classes: int | None = None,
    pretrained: bool = True,
    config: dict[str, Any] | None = None,
    lora: dict[str, Any] | None = None,
    tokenizer: str | None = None,
) -> nn.Module:
    """A transformers model, in fp32 unless `config` has a `dtype`.

    Args:
        name: A Hub name or a folder. Without `pretrained`, a kind such as `gpt2` will do.
        head: What it predicts.
        num_classes: The number of outputs, for `classification`.
        pretrained: Whether to load its weights.
        config: Changes to its config.
        lora: The arguments of peft's `LoraConfig`. Only the adapters and a new head are trained.
        tokenizer: The data's. A pretrained model refuses one with a vocabulary of another size.
    """
    if find_spec("transformers") is None or (lora is not None and find_spec("peft") is None):
        raise missing_extra("model=huggingface", "huggingface")
    import transformers

    changes, is_lm = dict(config or {}), head == "causal_lm"
    dtype = changes.pop("dtype", "float32")
    if not is_lm:
        if num_classes is None:
            raise UserError(
                "model.head=classification needs 'model.num_classes=${data:num_classes}'"
            )
        changes["num_labels"] = num_classes
    is_kind = not pretrained and name in transformers.CONFIG_MAPPING
    make: Any = (
        transformers.AutoConfig.for_model if is_kind else transformers.AutoConfig.from_pretrained
    )
    plain = make(name)
    for key in (key for key in changes if not hasattr(plain, key) and key != "attn_implementation"):
        raise UserError(f"model.config.{key} is no key of {name}.\n{nearest(key, plain.to_dict())}")
    settings = make(name, **changes)
    if pretrained and tokenizer not in (None, name):
        _check_vocabulary(name, settings.get_text_config().vocab_size, str(tokenizer))
    kind: Any = (
        transformers.AutoModelForCausalLM
        if is_lm
        else transformers.AutoModelForSequenceClassification
    )
    if pretrained:
        model = kind.from_pretrained(
            name, config=settings, dtype=dtype, ignore_mismatched_sizes=not is_lm
        )
    else:
        model = kind.from_config(settings, dtype=dtype)
    if lora is None:
        return model
    import peft

    task_type = "CAUSAL_LM" if is_lm else "SEQ_CLS"
    return peft.get_peft_model(model, peft.LoraConfig(**{"task_type": task_type, **lora}))


def _check_vocabulary(name: str, size: int, tokenizer: str) -> None:
    tokens = len(load_tokenizer(tokenizer))
    if not 0.9 * size <= tokens <= size:  # many models pad their embeddings a little
        raise UserError(
            f"dataset.tokenizer={tokenizer} has {tokens:,} tokens, but {name} was trained on "
            f"{size:,}.\nSet dataset.tokenizer={name}, or model.tokenizer=null if you mean it."
        )


class CausalLM:
    """Next-token prediction, averaged over the tokens that have a label. Reports perplexity.

    Args:
        prompts: Texts to continue after each validation, logged as `samples`.
        tokenizer: For those: a Hub name, a folder, or `bytes`.
        new_tokens: How many tokens to add to each, greedily.
    """

    def __init__(
        self, prompts: list[str] | None = None, tokenizer: str | None = None, new_tokens: int = 40
    ) -> None:
        if prompts and tokenizer is None:
            raise UserError("task.prompts needs task.tokenizer.")
        self.prompts, self.tokenizer, self.new_tokens = prompts or [], tokenizer, new_tokens

    def logits(self, model: nn.Module, batch: Any) -> torch.Tensor:
        inputs = {"input_ids": batch["input_ids"], "attention_mask": batch.get("attention_mask")}
        if "position_ids" in batch:  # a packed row: each token attends to its own document only
            places = batch["position_ids"]
            inputs |= {"position_ids": places, "attention_mask": _own_document(places, model.dtype)}
        return model(**inputs, use_cache=False).logits

    def loss(self, model: nn.Module, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        labels = batch.get("labels", batch["input_ids"])
        if "attention_mask" in batch:
            labels = labels.masked_fill(batch["attention_mask"] == 0, IGNORED)
        # Shifting the labels spares a copy of the logits.
        targets = functional.pad(labels[:, 1:], (0, 1), value=IGNORED).flatten()
        logits = self.logits(model, batch).flatten(0, 1).float()
        return functional.cross_entropy(logits, targets, reduction="sum"), (
            targets != IGNORED
        ).sum()

    def metrics(self, outputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {"perplexity": (outputs["loss"] / outputs["weight"]).exp()}

    def after_validation(self, context: Context, metrics: dict[str, float]) -> None:
        if self.prompts and self.tokenizer:
            tokenizer, texts = load_tokenizer(self.tokenizer), []
            for prompt in self.prompts:
                ids = torch.tensor(tokenizer([prompt])["input_ids"], device=context.device)
                ends = dict.fromkeys(["eos_token_id", "pad_token_id"], tokenizer.eos_token_id)
                generate: Any = context.model.generate
                longer = generate(
                    input_ids=ids,
                    attention_mask=torch.ones_like(ids),
                    max_new_tokens=self.new_tokens,
                    do_sample=False,
                    **ends,
                )
                texts.append(tokenizer.decode(longer[0].tolist(), skip_special_tokens=True))
            context.log_text("samples", "\n\n---\n\n".join(texts))


def _own_document(places: torch.Tensor, dtype: Any) -> torch.Tensor:
    """An additive mask. A token sees itself and as many before it as its position says."""
    steps = torch.arange(places.shape[1], device=places.device)
    distance = steps[:, None] - steps
    hidden = (distance < 0) | (distance > places[:, None, :, None])
    return hidden.to(dtype) * torch.finfo(dtype).min


class SequenceClassification(Classification):
    """Classifies padded texts with cross-entropy, and reports accuracy.

    Args:
        label_smoothing: Label smoothing for the training loss, from 0 to 1.
    """

    def loss(self, model: nn.Module, batch: Any) -> tuple[torch.Tensor, torch.Tensor | int]:
        return super().loss(*_as_classifier(model, batch))

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
        return super().evaluate(*_as_classifier(model, batch))

    def predict(self, model: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
        if "label" in batch:
            return super().predict(*_as_classifier(model, batch))
        outputs = super().predict(*_as_classifier(model, batch | {"label": None}))
        return {name: value for name, value in outputs.items() if name != "label"}


def _as_classifier(model: Any, batch: Any) -> tuple[Any, Any]:
    if "label" not in batch:
        raise UserError("task=sequence_classification needs dataset.label_column.")
    ids, mask = batch["input_ids"], batch["attention_mask"]
    # A decoder finds a text's last token by its padding, so use the model's own.
    if (padding := model.config.pad_token_id) is not None:
        ids = ids.masked_fill(mask == 0, padding)
    return lambda ids: model(input_ids=ids, attention_mask=mask).logits, (ids, batch["label"])
