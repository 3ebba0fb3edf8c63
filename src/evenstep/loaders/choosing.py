"""The loaders that depend on what the dataset is."""

from evenstep.loaders import memory
from evenstep.loaders.feed import Feed, Loader
from evenstep.loaders.streaming import Streaming
from evenstep.loaders.threads import Threads, crops_photos
from evenstep.loaders.workers import Workers
from evenstep.sources.image_files import ImageFiles
from evenstep.sources.splits import is_iterable


def auto(feed: Feed, local_ranks: int = 1, workers: int | None = None, prefetch: int = 2) -> Loader:
    """The fastest loader that fits the dataset and its augmentation."""
    if memory.obstacle(feed) is None and not feed.augment.per_record:
        return memory.Memory(feed)
    if crops_photos(feed) or (feed.is_plain(ImageFiles) and not feed.augment.per_record):
        return Threads(feed, local_ranks, workers, prefetch)
    return in_workers(feed, local_ranks, workers, prefetch)


def in_workers(
    feed: Feed, local_ranks: int = 1, workers: int | None = None, prefetch: int = 2
) -> Loader:
    kind = Streaming if is_iterable(feed.dataset) else Workers
    return kind(feed, local_ranks, workers, prefetch)
