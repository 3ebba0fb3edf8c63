"""Records can be repeated, and have not changed."""

import copy
from contextlib import suppress
from itertools import islice
from typing import Any

from torch.utils.data import ConcatDataset

from evenstep.checks.samples import Sample, first_items, read_items, spread_over
from evenstep.config.factory import Factory
from evenstep.errors import UserError
from evenstep.loaders.feed import RecordError
from evenstep.refusals import refuse
from evenstep.rng import preserved_generators, seed_globals
from evenstep.sources.buckets import without_buckets
from evenstep.sources.contents import Contents, can_look_into, contents_of_splits
from evenstep.sources.digest import digest
from evenstep.sources.kinds import is_iterable, unwrapped

SAMPLED = "sampled items"
_RECORDS = 16


def check_repeatable(split: str, sample: Sample) -> None:
    if any(digest(each) != digest(sample.items) for each in sample.read_again):
        refuse(
            "records",
            f"reading the same records of dataset.{split} twice gave different data, so this run "
            "could not be repeated or resumed.\nDraw from torch, numpy.random, random, or a "
            "seeded generator that the dataset makes in __init__. Keep no other state between "
            "records, and seek in a file before each read.",
        )
    if slots := range(min(len(sample.records), 4)):
        micro_batch = sample.micro_batch(slots)
        if len({digest(sample.collated(micro_batch, slots)) for _ in range(2)}) > 1:
            refuse(
                "records",
                f"augmenting and collating the same records of dataset.{split} twice gave "
                "different batches, so this run could not be repeated or resumed.\nDraw from "
                "torch, numpy.random or random there, and keep no other state.",
            )


def carries_state_over_passes(dataset: Any) -> bool:
    """Whether an iterable without a `state_dict` gives other records when it is started again."""
    if not is_iterable(dataset) or hasattr(dataset, "state_dict") or hasattr(dataset, "set_epoch"):
        return False
    starts = set()
    with suppress(Exception), preserved_generators():  # it may hold what cannot be copied
        twice = copy.deepcopy(dataset)
        for _ in range(2):
            seed_globals(0, "passes", 0)
            starts.add(digest(list(islice(twice, _RECORDS))))
    return len(starts) > 1


def data_of(factory: Factory) -> Contents:
    """What the splits hold. Of a dataset that evenstep cannot look into, it reads a few records."""
    splits = factory.splits
    own = {"training": ("train", without_buckets(splits.train))}
    if splits.val is not None and splits.carved is None:
        own["validation"] = "val", splits.val
    own |= {f"extra_val.{name}": (f"extra_val.{name}", each) for name, each in splits.extra.items()}
    with preserved_generators():
        sampled = {
            f"{name} {SAMPLED}": _digest_of(factory, split, unwrapped(dataset)[0])
            for name, (split, dataset) in own.items()
            if _is_opaque(dataset)
        }
    return contents_of_splits(splits) | sampled


def _is_opaque(dataset: Any) -> bool:
    whole = unwrapped(dataset)[0]
    if isinstance(whole, ConcatDataset):
        return any(map(_is_opaque, whole.datasets))
    return not can_look_into(whole)


def _digest_of(factory: Factory, split: str, dataset: Any) -> str:
    if is_iterable(dataset):
        return digest(first_items(factory, split, dataset, _RECORDS))
    try:
        return digest(read_items(factory, dataset, spread_over(len(dataset), _RECORDS), 1))
    except (RecordError, UserError):  # the sampler may never ask for that record
        return "unreadable"
