"""Loaders: they read the records of each micro-batch and put them on the device."""

from evenstep.loaders.auto import auto, in_workers
from evenstep.loaders.base import Loader
from evenstep.loaders.dali import Dali
from evenstep.loaders.feed import Feed
from evenstep.loaders.memory import Memory
from evenstep.loaders.threads import Threads

__all__ = ["Dali", "Feed", "Loader", "Memory", "Threads", "auto", "in_workers"]
