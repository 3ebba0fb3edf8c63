"""From a dataset and a sampler to one rank's stream of batches. `train` and `Steps` share it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from evenstep.clock import Plan
from evenstep.errors import UserError
from evenstep.interfaces import with_defaults
from evenstep.loaders import Feed, Loader
from evenstep.samplers import Sampler, Sequential, Shuffle
from evenstep.samplers.replayed import Replayed
from evenstep.samplers.slicing import Slicing
from evenstep.samplers.stream import ENDLESS, MicroBatch, Stream
from evenstep.sources.fingerprint import fingerprint
from evenstep.sources.iterables import ShardGroups
from evenstep.sources.kinds import is_iterable


@dataclass(frozen=True)
class Pipeline:
    feed: Feed
    stream: Stream  # which records this rank trains on at each step
    loader: Loader
    fingerprint: dict[str, Any]  # of the data and the order, to tell whether a checkpoint fits


def build_pipeline(
    feed: Feed,
    plan: Plan,
    make_sampler: Callable[[], Any],
    make_loader: Callable[[Feed], Loader],
    slicing: Slicing,
    rank: int,
) -> Pipeline:
    own = make_sampler()
    sampler: Sampler
    if is_iterable(feed.dataset):  # the loader lays positions over it, and shuffles it in blocks
        check_sampler_for_iterable(type(own))
        feed = replace(feed, shuffle_buffer=own.buffer if isinstance(own, Shuffle) else None)
        sampler = Sequential(ENDLESS)
    elif hasattr(own, "__iter__") and not hasattr(own, "records_at"):  # a torch Sampler
        sampler = Replayed(make_sampler, len(feed.dataset), feed.seed, plan.ruler.batch_size)
    else:
        sampler = with_defaults(own, Sampler, "sampler")
    slicing = replace(slicing, group_size=sampler.group_size)
    slicing.check(plan.ruler, sampler.pattern_size)
    sizes = (n for batch in plan.ruler.batch_sizes for own in slicing.sizes(batch) for n in own)
    feed = replace(feed, largest_batch=max(sizes))
    stream = Stream(plan, sampler, slicing, rank)
    if feed.lanes is not None:
        if not is_iterable(feed.dataset):
            raise UserError(
                "dataset.lanes is for iterables. A map-style dataset is shared out anyway."
            )
        feed.lanes.check(plan.ruler, slicing, ShardGroups(feed.dataset, 0, None).shards)
    loader = make_loader(feed)
    if feed.lanes is not None and not loader.bookmark_is_per_rank:
        raise UserError("dataset.lanes needs loader=auto or loader=workers.")
    return Pipeline(feed, stream, loader, fingerprint(feed.dataset, sampler))


def first_records(pipeline: Pipeline, count: int | None = None) -> MicroBatch:
    """Rank 0's first micro-batch, or its first `count` records."""
    first = next(replace(pipeline.stream, rank=0).micro_batches())
    return MicroBatch(first.positions[:count], first.records[:count], first.batch_start)


def check_sampler_for_iterable(kind: Any) -> None:
    if not (isinstance(kind, type) and issubclass(kind, Shuffle | Sequential)):
        raise UserError(
            f"the sampler {kind.__name__} needs random access, but the training set is an "
            "iterable.\nUse sampler=shuffle or sampler=sequential, or a map-style dataset."
        )
