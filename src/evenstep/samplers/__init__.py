"""Which record stands at each position, and which positions each rank trains on."""

from evenstep.samplers.partial import Partial
from evenstep.samplers.sequential import Sequential
from evenstep.samplers.shuffle import Shuffle

__all__ = ["Partial", "Sequential", "Shuffle"]
