"""From the stream's micro-batches to tensors on the device."""

from evenstep.loaders.auto import auto
from evenstep.loaders.memory import Memory
from evenstep.loaders.workers import Workers

__all__ = ["Memory", "Workers", "auto"]
