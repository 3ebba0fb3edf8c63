from evenstep.loaders.feed import Feed, Loader
from evenstep.loaders.memory import Memory, obstacle
from evenstep.loaders.workers import Workers


def auto(feed: Feed, local_ranks: int = 1, workers: int | None = None, prefetch: int = 2) -> Loader:
    """The fastest loader that fits the dataset and its augmentation."""
    if obstacle(feed) is None and not feed.augment.per_record:
        return Memory(feed)
    return Workers(feed, local_ranks, workers, prefetch)
