"""Functions that choose a loader to suit the dataset."""

from evenstep.loaders import memory
from evenstep.loaders.base import Loader
from evenstep.loaders.feed import Feed
from evenstep.loaders.lanes import LaneLoader
from evenstep.loaders.streaming import Streaming
from evenstep.loaders.threads import Threads, crops_photos
from evenstep.loaders.workers import Workers
from evenstep.sources.image_files import ImageFiles
from evenstep.sources.iterables import ShardGroups
from evenstep.sources.kinds import is_iterable


def auto(feed: Feed, local_ranks: int = 1, workers: int | None = None, prefetch: int = 2) -> Loader:
    """Picks the fastest loader that supports the dataset and its augmentation.

    Args:
        feed: The dataset, with its augmentation and device.
        local_ranks: How many ranks share this machine's cores.
        workers: Threads or worker processes per rank. None chooses from the number of cores.
        prefetch: How many micro-batches to load ahead, per worker if they are processes.
    """
    if memory.obstacle(feed) is None and not feed.augment.per_record:
        return memory.Memory(feed)
    if crops_photos(feed) or (feed.is_plain(ImageFiles) and not feed.augment.per_record):
        return Threads(feed, local_ranks, workers, prefetch)
    return in_workers(feed, local_ranks, workers, prefetch)


def in_workers(
    feed: Feed, local_ranks: int = 1, workers: int | None = None, prefetch: int = 2
) -> Loader:
    """A loader for any dataset, map-style or iterable, that uses DataLoader worker processes.

    Args:
        feed: The dataset, with its augmentation and device.
        local_ranks: How many ranks share this machine's cores.
        workers: Processes per rank. 0 loads in the main process; None chooses from the cores.
        prefetch: How many micro-batches (chunks, for an iterable) each worker loads ahead.
    """
    if feed.lanes is not None and is_iterable(feed.dataset):
        # A validation set with too few shards is read whole by every rank.
        if feed.training or ShardGroups(feed.dataset, 0, None).shards >= max(feed.lanes.count, 2):
            return LaneLoader(feed, feed.lanes, local_ranks, workers, prefetch)
    kind = Streaming if is_iterable(feed.dataset) else Workers
    return kind(feed, local_ranks, workers, prefetch)
