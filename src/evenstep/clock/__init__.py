"""Durations, the plan that a schedule resolves into, and learning-rate curves."""

from evenstep.clock.durations import Duration
from evenstep.clock.lr import Constant, Cosine, OneCycle, Step
from evenstep.clock.plan import Plan
from evenstep.clock.schedule import Schedule

__all__ = ["Constant", "Cosine", "Duration", "OneCycle", "Plan", "Schedule", "Step"]
