"""Samplers: which record is at each position, and which positions each rank trains on."""

from evenstep.samplers.balanced import Balanced
from evenstep.samplers.base import Sampler
from evenstep.samplers.by_length import ByLength
from evenstep.samplers.mixture import Mixture
from evenstep.samplers.one_batch import OneBatch
from evenstep.samplers.partial import Partial
from evenstep.samplers.pk import PK
from evenstep.samplers.sequential import Sequential
from evenstep.samplers.shuffle import Shuffle
from evenstep.samplers.triplet import Triplet
from evenstep.samplers.weighted import Weighted

__all__ = [
    "PK",
    "Balanced",
    "ByLength",
    "Mixture",
    "OneBatch",
    "Partial",
    "Sampler",
    "Sequential",
    "Shuffle",
    "Triplet",
    "Weighted",
]
