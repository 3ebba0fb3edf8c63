"""From the stream's micro-batches to tensors on the device."""

from evenstep.loaders.choosing import auto, in_workers
from evenstep.loaders.memory import Memory

__all__ = ["Memory", "auto", "in_workers"]
