"""Packing changes nothing: one packed row against its documents alone."""

from typing import Any

import torch

from evenstep.attributes import find_inside
from evenstep.checks.samples import Sample, first_items
from evenstep.config.experiment import Experiment
from evenstep.config.trial import Trial
from evenstep.interfaces import class_name
from evenstep.loaders import Feed
from evenstep.refusals import accepted, refuse
from evenstep.sources.text.huggingface import IGNORED
from evenstep.sources.text.token_rows import PackedRows
from evenstep.sources.text.token_stream import TokenStream

# Short ones, since a leak shows most in the first tokens of a document.
_DOCUMENTS, _TOKENS = 4, 8


def check_packing(experiment: Experiment, feed: Feed) -> None:
    found = find_inside([experiment.splits.train], _is_packed)
    if not found or "packing" in accepted():
        return
    rows = next(iter(found.values()))
    length = min(_TOKENS, rows.context // 2)
    if isinstance(rows, TokenStream):
        tokens = first_items(experiment.factory, "train", rows, 1)[0]["input_ids"]
    else:
        tokens = rows.tokens
    count = min(_DOCUMENTS, rows.context // length, len(tokens) // length)
    if length < 2 or count < 2:
        return
    documents = torch.tensor(tokens[0 : count * length].tolist()).split(length)
    items = [_row(documents), *(_row([each]) for each in documents)]
    sample = Sample(feed, list(range(len(items))), items)
    with Trial.of(experiment) as trial:
        try:
            packed, again = (_loss(trial, sample.batch([0]), seed) for seed in (0, 1))
            alone = sum(_loss(trial, sample.batch([slot]), 0) for slot in sample.records[1:])
        except Exception:  # the model may need rows of full length; a mistake shows later
            return
    is_full = all(each.dtype == torch.float32 for each in experiment.model.parameters())
    tolerance = (2e-5 if is_full and not experiment.settings.tf32 else 2e-2) * abs(alone)
    if (
        abs(packed - again) <= tolerance / 10 and abs(packed - alone) > tolerance
    ):  # else it is noise
        refuse(
            "packing",
            f"under dataset.packing=documents, a row's loss is {packed:.6g}, and that of its "
            f"documents alone is {alone:.6g}. So the model, as {class_name(experiment.task)} calls "
            "it, lets them affect each other.\nKeep them apart by the batch's position_ids, and "
            "take the loss over its labels, as task=causal_lm does. Or set dataset.packing=stream.",
        )


def _is_packed(dataset: Any) -> bool:
    return (
        dataset.is_packed if isinstance(dataset, TokenStream) else isinstance(dataset, PackedRows)
    )


def _row(documents: Any) -> dict[str, torch.Tensor]:
    tokens = torch.cat(list(documents))
    places = torch.cat([torch.arange(len(each)) for each in documents])
    labels = tokens.masked_fill(places == 0, IGNORED)
    return {"input_ids": tokens, "position_ids": places, "labels": labels}


def _loss(trial: Trial, batch: Any, seed: int) -> float:
    return float(torch.as_tensor(trial.evaluate(batch, seed, autocasts=False)["loss"]).sum())
