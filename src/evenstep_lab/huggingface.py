"""transformers' models, with LoRA through peft, and their tasks."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from evenstep.errors import UserError, missing_extra, nearest
from evenstep.sources import hub_commit, load_tokenizer
from evenstep.training import Context, from_mean

from evenstep_lab.chunked_loss import chunk_size, summed_loss
from evenstep_lab.language_probes import adds_losses, has_plain_head, keeps_documents_apart
from evenstep_lab.models import order_head
from evenstep_lab.stored_weights import put_weights_aside, stored_type
from evenstep_lab.tasks import IGNORED, Classification

_INPUTS = ("input_ids", "attention_mask", "position_ids")
_PEFT_TASKS = {
    "AutoModelForCausalLM": "CAUSAL_LM",
    "AutoModelForSeq2SeqLM": "SEQ_2_SEQ_LM",
    "AutoModelForSequenceClassification": "SEQ_CLS",
    "AutoModelForTokenClassification": "TOKEN_CLS",
    "AutoModelForQuestionAnswering": "QUESTION_ANS",
}


def transformers_model(
    name: str,
    head: str = "causal_lm",
    num_classes: int | None = None,
    pretrained: bool = True,
    config: dict[str, Any] | None = None,
    lora: dict[str, Any] | None = None,
    tokenizer: str | None = None,
    classes: list[str] | None = None,
) -> nn.Module:
    """A transformers model, in fp32 unless `config` has a `dtype`.

    Args:
        name: A Hub name, which may end in `@revision`, or a folder. Without `pretrained`, a kind
            such as `gpt2` will do.
        head: One of transformers' `AutoModelFor...` classes, by its name or as in `masked_lm`.
            `classification` is short for `sequence_classification`.
        num_classes: The number of outputs, for a head that classifies.
        pretrained: Whether to load its weights.
        config: Changes to its config.
        lora: The arguments of peft's `LoraConfig`. Only the adapters and a new head are trained.
        tokenizer: The data's, which gives the end token. A pretrained model refuses one with a
            vocabulary of another size.
        classes: The data's. A trained head that has these labels is put in their order.
    """
    if find_spec("transformers") is None or (lora is not None and find_spec("peft") is None):
        raise missing_extra("model=huggingface", "huggingface")
    import transformers

    kind, changes = _auto_class(head), dict(config or {})
    dtype, classifies = changes.pop("dtype", "float32"), kind.__name__.endswith("Classification")
    if classifies and num_classes is None:
        raise UserError(f"model.head={head} needs 'model.num_classes=${{data:num_classes}}'")
    if num_classes is not None and kind.__name__ != "AutoModelForCausalLM":
        changes["num_labels"] = num_classes
    is_kind = not pretrained and name in transformers.CONFIG_MAPPING
    repository, revision = (name, None) if is_kind else hub_commit(name)
    make: Any = partial(transformers.AutoConfig.from_pretrained, repository, revision=revision)
    make = partial(transformers.AutoConfig.for_model, name) if is_kind else make
    plain = make()
    for key in (key for key in changes if not hasattr(plain, key) and key != "attn_implementation"):
        raise UserError(f"model.config.{key} is no key of {name}.\n{nearest(key, plain.to_dict())}")
    settings = make(**changes)
    if pretrained and tokenizer not in (None, name):
        _check_vocabulary(name, settings.get_text_config().vocab_size, str(tokenizer))

    # Under `parallel.meta_init`, the weights stay in their files until a block needs them.
    is_lazy = pretrained and torch.get_default_device().type == "meta"
    with torch.device("cpu") if is_lazy else nullcontext():
        drawn: list[str] = []  # the weights that the checkpoint lacks
        if pretrained:
            model, loading = kind.from_pretrained(
                repository,
                revision=revision,
                config=settings,
                dtype=(stored_type(repository, revision) if is_lazy else None) or dtype,
                ignore_mismatched_sizes="num_labels" in changes,
                output_loading_info=True,
            )
            drawn = sorted(loading["missing_keys"])
        else:
            model = kind.from_config(settings, dtype=dtype)
        _set_special_tokens(model, tokenizer and load_tokenizer(tokenizer), pretrained, changes)
        if kind.__name__ == "AutoModelForCausalLM":
            _probe(model, changes.get("attn_implementation") or "")
        elif classifies and classes and len(classes) == num_classes:
            labels = [label for _, label in sorted(plain.id2label.items())]
            order_head(model, labels if pretrained else None, classes)
            model.config.id2label = dict(enumerate(classes))
            model.config.label2id = {label: number for number, label in enumerate(classes)}
        adapt = partial(_with_adapters, lora, _PEFT_TASKS.get(kind.__name__), drawn)
        if not is_lazy:
            return adapt(model)
        model.config.dtype = dtype
        return put_weights_aside(model, lambda: kind.from_config(settings, dtype=dtype), adapt)


def _auto_class(head: str) -> Any:
    import transformers

    names = (name for name in dir(transformers) if name.startswith("AutoModelFor"))
    known = {name.removeprefix("AutoModelFor").lower(): name for name in names}
    known["classification"] = known["sequenceclassification"]
    if (name := known.get(head.removeprefix("AutoModelFor").replace("_", "").lower())) is None:
        raise UserError(
            f"model.head={head} is none of transformers' AutoModelFor... classes.\n"
            + nearest(head.replace("_", ""), known)
        )
    return getattr(transformers, name)


def _probe(model: Any, attention: str) -> None:
    """Notes on the model what `CausalLM` needs to know of it."""
    model.takes_one_row = "flash" in attention
    if model.takes_one_row:  # which cannot run on the CPU
        model.set_attn_implementation("eager")
    model.keeps_documents_apart = keeps_documents_apart(model)
    model.adds_losses = adds_losses(model)
    model.has_plain_head = has_plain_head(model)
    if model.takes_one_row:
        model.set_attn_implementation(attention)


def _with_adapters(
    lora: dict[str, Any] | None, task: str | None, drawn: list[str], model: Any
) -> Any:
    if lora is None:
        return model
    import peft

    defaults: dict[str, Any] = {"task_type": task}
    if task != "CAUSAL_LM":
        # Adapters that are saved alone must carry every layer that their base would draw anew.
        # peft knows the heads of its own tasks.
        prefix = model.base_model_prefix if task else ""
        if layers := {key.rpartition(".")[0] for key in drawn if key.startswith(prefix)}:
            defaults["modules_to_save"] = sorted(layers)
    try:
        return peft.get_peft_model(model, peft.LoraConfig(**defaults | lora))
    except ValueError as error:
        if "target" not in str(error).lower():
            raise
        raise UserError(
            f"model.lora does not fit the model: {error}\nName its layers, or take them all "
            "with ++model.lora.target_modules=all-linear"
        ) from error


def _set_special_tokens(
    model: Any, tokenizer: Any, pretrained: bool, stated: dict[str, Any]
) -> None:
    """A kind's default tokens are those of some other tokenizer."""
    config, end = model.config.get_text_config(), getattr(tokenizer, "eos_token_id", None)
    if not model.can_generate():
        config.use_cache = False  # a recomputed block would add to a decoder's cache twice
        if getattr(config, "pad_token_id", None) is None:  # a decoder finds a text's end by it
            ends = np.ravel(getattr(config, "eos_token_id", [])).tolist()
            choices = [getattr(tokenizer, "pad_token_id", None), end, *ends]
            config.pad_token_id = next((each for each in choices if each is not None), None)
            model.config.pad_token_id = config.pad_token_id
    elif end is not None and "eos_token_id" not in stated:
        generation = model.generation_config
        known = np.ravel(generation.eos_token_id).tolist()
        if not pretrained:
            config.eos_token_id = generation.eos_token_id = end
            config.bos_token_id = generation.bos_token_id = getattr(tokenizer, "bos_token_id", None)
        elif end not in known:
            generation.eos_token_id = [end, *(each for each in known if each is not None)]


def _check_vocabulary(name: str, size: int, tokenizer: str) -> None:
    tokens = len(load_tokenizer(tokenizer))
    if not 0.9 * size <= tokens <= size:  # many models pad their embeddings a little
        fix = f"Set dataset.tokenizer={name}"
        if tokenizer.startswith("ids:"):  # which names no tokenizer, but what token files hold
            fix = "Make the files again with its tokenizer, or set model.pretrained=false"
        raise UserError(
            f"dataset.tokenizer={tokenizer} has {tokens:,} tokens, but {name} was trained on "
            f"{size:,}.\n{fix}, or model.tokenizer=null if you mean it."
        )


class CausalLM:
    """Next-token prediction, averaged over the tokens that have a label. Reports perplexity.

    Args:
        prompts: Texts to continue after each validation, logged as `samples`.
        tokenizer: For those: a Hub name, a folder, or `bytes`.
        new_tokens: How many tokens to add to each, greedily.
        as_chat: Whether each is put to the model as a user's message, by the chat template.
    """

    def __init__(
        self,
        prompts: list[str] | None = None,
        tokenizer: str | None = None,
        new_tokens: int = 40,
        as_chat: bool = False,
    ) -> None:
        if prompts and tokenizer is None:
            raise UserError("task.prompts needs task.tokenizer.")
        self.prompts, self.tokenizer, self.new_tokens = prompts or [], tokenizer, new_tokens
        self.as_chat = as_chat

    def loss(self, model: Any, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """With whatever the model adds to it, such as its router's loss."""
        routes = getattr(getattr(model, "config", None), "output_router_logits", False)
        return self._summed(model, batch, getattr(model, "adds_losses", None) or routes)

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
        """The cross-entropy alone, of which the perplexity is made."""
        loss, weight = self._summed(model, batch, uses_own_loss=False)
        return {"loss": loss, "weight": weight}

    def logits(self, model: nn.Module, batch: Any) -> torch.Tensor:
        inputs = {name: batch[name] for name in _INPUTS if name in batch}
        return model(**inputs, use_cache=False).logits

    def _summed(self, model: Any, batch: Any, uses_own_loss: bool) -> tuple[Any, Any]:
        check_length(model, batch["input_ids"].shape[1])
        # Attention keeps to a document by `position_ids`. Convolutions and recurrences do not.
        is_safe = "position_ids" not in batch or getattr(model, "keeps_documents_apart", False)
        if is_safe and "position_ids" in batch and getattr(model, "takes_one_row", False):
            # FlashAttention finds the documents by `position_ids` only in a batch of one row.
            batch = {
                name: batch[name].reshape(1, -1) for name in (*_INPUTS, "labels") if name in batch
            }
        sums = []
        for part in [batch] if is_safe else _unpacked(batch, isinstance(model, FSDPModule)):
            labels = part.get("labels", part["input_ids"])
            if "attention_mask" in part:
                labels = labels.masked_fill(part["attention_mask"] == 0, IGNORED)
            # Shifting the labels spares a copy of the logits.
            targets = functional.pad(labels[:, 1:], (0, 1), value=IGNORED).flatten()
            weight = (targets != IGNORED).sum()
            if uses_own_loss:
                inputs = {name: part[name] for name in _INPUTS if name in part}
                loss = from_mean(model(**inputs, labels=labels, use_cache=False).loss, weight)[0]
            elif (head := plain_head(model, len(targets))) and type(self).logits is CausalLM.logits:
                chosen = (targets != IGNORED).nonzero().flatten()
                hidden = last_hidden_states(model, part).flatten(0, 1)
                loss = summed_loss(hidden[chosen], head, targets[chosen])
            else:
                logits = self.logits(model, part).flatten(0, 1).float()
                loss = functional.cross_entropy(logits, targets, reduction="sum")
            sums.append((loss, weight))
        return sum(loss for loss, _ in sums), sum(weight for _, weight in sums)

    def metrics(self, outputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {"perplexity": (outputs["loss"] / outputs["weight"]).exp()}

    def after_validation(self, context: Context, metrics: dict[str, float]) -> None:
        if self.prompts and self.tokenizer:
            tokenizer, texts = load_tokenizer(self.tokenizer), []
            for prompt in self.prompts:
                ends = {"pad_token_id": tokenizer.eos_token_id}
                if self.as_chat:  # the model knows the tokens that end its turns
                    asked = [[{"role": "user", "content": prompt}]]
                    encoded = tokenizer.apply_chat_template(
                        asked, add_generation_prompt=True, return_dict=True
                    )
                else:
                    encoded, ends["eos_token_id"] = tokenizer([prompt]), tokenizer.eos_token_id
                ids = torch.tensor(encoded["input_ids"], device=context.device)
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


def plain_head(model: Any, tokens: int) -> nn.Linear | None:
    """The model's head, if the loss of so many tokens can and should go through it in chunks."""
    if not getattr(model, "has_plain_head", False):
        return None
    head = model.get_output_embeddings()  # adapters or FSDP may have changed its class
    return head if type(head) is nn.Linear and tokens > chunk_size(head) else None


def last_hidden_states(model: nn.Module, batch: Any) -> torch.Tensor:
    inputs = {name: batch[name] for name in _INPUTS if name in batch}
    output = model(**inputs, use_cache=False, output_hidden_states=True, logits_to_keep=1)
    return output.hidden_states[-1]


def _unpacked(batch: Any, in_one_call: bool) -> Iterator[dict[str, torch.Tensor]]:
    """The documents of packed rows, each in a row of its own. Those of like length go together."""
    starts = (batch["position_ids"].flatten() == 0).nonzero().flatten()[1:].tolist()
    pieces = [batch.get(name, batch["input_ids"]).flatten() for name in ("input_ids", "labels")]
    documents = list(zip(*(each.tensor_split(starts) for each in pieces), strict=True))
    labelled = [each for each in documents if (each[1] != IGNORED).any()]  # the rest is padding
    groups: dict[int, list[Any]] = {}
    for document in labelled or documents[:1]:
        groups.setdefault(0 if in_one_call else len(document[0]).bit_length(), []).append(document)
    for group in groups.values():
        ids, labels = map(list, zip(*group, strict=True))
        yield {
            "input_ids": pad_sequence(ids, True),
            "attention_mask": pad_sequence(list(map(torch.ones_like, ids)), True),
            "labels": pad_sequence(labels, True, IGNORED),
        }


def check_length(model: Any, length: int) -> None:
    """Only a table of positions sets a hard limit."""
    longest = getattr(getattr(model, "config", None), "max_position_embeddings", None) or length
    if length > longest:
        tables = (each for each in model.modules() if isinstance(each, nn.Embedding))
        if any(longest <= each.num_embeddings <= longest + 2 for each in tables):
            raise UserError(
                f"the model takes {longest:,} tokens, and a batch has {length:,}.\nSet "
                f"dataset.context or, to cut texts, dataset.max_length to {longest} or less."
            )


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
    check_length(model, ids.shape[1])
    # A decoder finds a text's last token by its padding, so use the model's own.
    if (padding := model.config.pad_token_id) is not None:
        ids = ids.masked_fill(mask == 0, padding)
    more = {name: batch[name] for name in ("attention_mask", "token_type_ids") if name in batch}
    return lambda ids: model(input_ids=ids, **more).logits, (ids, batch["label"])
