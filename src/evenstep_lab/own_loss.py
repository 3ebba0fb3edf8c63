"""Tasks for any transformers model that computes its own loss from a batch with `labels`."""

from typing import Any

import torch
from torch import nn

from evenstep.augment import Augment, Place
from evenstep.errors import UserError
from evenstep.sources import load_tokenizer
from evenstep.training import from_mean

from evenstep_lab.tasks import IGNORED


class OwnLoss:
    """Calls the model on the batch, and weighs its mean loss by what that is the mean of."""

    def loss(self, model: Any, batch: Any) -> tuple[torch.Tensor, Any]:
        return self._forward(model, batch)[:2]

    def evaluate(self, model: Any, batch: Any) -> dict[str, Any]:
        """With the accuracy, if the model gives a row of logits for each label."""
        loss, weight, logits, labels = self._forward(model, batch)
        outputs = {"loss": loss, "weight": weight}
        if labels is not None and logits is not None and logits.shape[:-1] == labels.shape:
            outputs["accuracy"] = (logits.argmax(-1) == labels).sum()
        return outputs

    def _forward(self, model: Any, batch: Any) -> tuple[Any, Any, Any, Any]:
        if not hasattr(batch, "keys"):  # an image and its class
            batch = dict(zip((model.main_input_name, "labels"), batch, strict=True))
        inputs = {"labels" if name == "label" else name: value for name, value in batch.items()}
        output = model(**inputs)
        if output.get("loss") is None:
            raise UserError(
                f"the model computes no loss from {', '.join(inputs)}.\nGive the batch its labels: "
                "by dataset.label_column or dataset.target_column, or with augment=mask_tokens."
            )
        records = len(next(value for value in inputs.values() if torch.is_tensor(value)))
        is_ctc = _is_ctc(model, inputs)
        if is_ctc and model.config.ctc_loss_reduction == "sum":
            return output.loss, records, None, None
        labels = None if is_ctc else _counted_labels(model, inputs.get("labels"))
        weight = records if labels is None else (labels != IGNORED).sum()
        return *from_mean(output.loss, weight), output.get("logits"), labels


def _is_ctc(model: Any, inputs: dict[str, Any]) -> bool:
    """A speech model's config names a reduction whatever its head. A class is no transcript."""
    return hasattr(model.config, "ctc_loss_reduction") and inputs["labels"].ndim == 2


def _counted_labels(model: Any, labels: Any) -> torch.Tensor | None:
    """The classes that the loss is a mean over, in line with the logits. None if it is records."""
    config = model.config
    is_by_record = getattr(config, "problem_type", None) in (
        "regression",
        "multi_label_classification",
    )
    if not torch.is_tensor(labels) or labels.is_floating_point() or is_by_record:
        return None
    if model.can_generate() and not config.is_encoder_decoder:  # it predicts the next token
        return nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
    return labels.masked_fill(
        labels == getattr(config, "semantic_loss_ignore_index", IGNORED), IGNORED
    )


class Seq2Seq(OwnLoss):
    """Also generates each validation record's text, and reports the share that is the target's.

    Args:
        tokenizer: A Hub name, or a folder.
        new_tokens: The most tokens to generate, greedily.
        shown: How many of the texts are logged, as the table `val/samples`.
    """

    def __init__(self, tokenizer: str, new_tokens: int = 64, shown: int = 32) -> None:
        self.tokenizer, self.new_tokens, self.shown = tokenizer, new_tokens, shown

    def evaluate(self, model: Any, batch: Any) -> dict[str, Any]:
        loss, weight = self.loss(model, batch)
        return {"loss": loss, "weight": weight, **self.predict(model, batch)}

    def predict(self, model: Any, batch: Any) -> dict[str, list[str]]:
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
        generated = model.generate(
            **inputs,
            max_new_tokens=self.new_tokens,
            do_sample=False,
            num_beams=1,
            synced_gpus=False,
        )
        rows = {"input": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)}
        rows |= {"target": batch["labels"]} if "labels" in batch else {}
        decode = load_tokenizer(self.tokenizer).decode
        return {
            name: [decode(row[row != IGNORED].tolist(), skip_special_tokens=True) for row in tokens]
            for name, tokens in (rows | {"generated": generated}).items()
        }

    def metrics(self, outputs: dict[str, Any]) -> dict[str, Any]:
        columns = ("input", "target", "generated")
        rows = [
            dict(zip(columns, row, strict=True))
            for row in zip(*(outputs[name] for name in columns), strict=True)
        ]
        matches = sum(row["generated"].strip() == row["target"].strip() for row in rows)
        return {"exact_match": matches / len(rows), "samples": rows[: self.shown]}


class MaskTokens(Augment):
    """BERT's masking. It follows a record's position, so validation always has the same masks.

    Args:
        tokenizer: A Hub name, or a folder.
        probability: The share of tokens to predict. Of those, 80% are masked, 10% are replaced by
            a random token, and 10% stay.
    """

    def __init__(self, tokenizer: str, probability: float = 0.15) -> None:
        own = load_tokenizer(tokenizer)
        if getattr(own, "mask_token_id", None) is None:
            raise UserError(
                f"the tokenizer {tokenizer} has no mask token. Use an encoder's, such as BERT's."
            )
        if not 0 < probability <= 1:
            raise UserError(f"augment.probability={probability}, but it must be above 0, up to 1.")
        self.mask, self.size, self.probability = own.mask_token_id, len(own), probability
        self.special = torch.tensor(own.all_special_ids)

    def record(self, item: Any, place: Place) -> Any:
        ids = torch.as_tensor(item["input_ids"])
        is_chosen = (torch.rand(len(ids)) < self.probability) & ~torch.isin(ids, self.special)
        fate = torch.rand(len(ids))
        changed = torch.where(fate < 0.8, self.mask, torch.randint(self.size, ids.shape))
        inputs = {name: value for name, value in item.items() if name != "label"}
        return inputs | {
            "input_ids": torch.where(is_chosen & (fate < 0.9), changed, ids),
            "labels": torch.where(is_chosen, ids, IGNORED),
        }
