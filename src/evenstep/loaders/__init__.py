"""From the stream's micro-batches to tensors on the device."""

from evenstep.loaders.choosing import auto, in_workers
from evenstep.loaders.dali import Dali
from evenstep.loaders.memory import Memory
from evenstep.loaders.threads import Threads

__all__ = ["Dali", "Memory", "Threads", "auto", "in_workers"]
