"""Durations, the plan that a schedule resolves into, and learning-rate curves."""

from evenstep.clock.durations import Duration
from evenstep.clock.lr import WSD, Constant, Cosine, OneCycle, Step
from evenstep.clock.plan import Plan
from evenstep.clock.schedule import Schedule
from evenstep.clock.schedulers import Plateau

__all__ = [
    "WSD",
    "Constant",
    "Cosine",
    "Duration",
    "OneCycle",
    "Plan",
    "Plateau",
    "Schedule",
    "Step",
]
