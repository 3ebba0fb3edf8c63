"""A plan that notes when it is asked for something that depends on the run's length."""

from dataclasses import dataclass, field, fields
from typing import Any

from evenstep.clock.plan import Plan

_OF_THE_LENGTH = frozenset(("total_steps", "validation", "checkpoint", "log"))


@dataclass(frozen=True, kw_only=True)
class WatchedPlan(Plan):
    """What augmentations, samplers and hooks get, so that a sweep knows what it may share."""

    unwatched: Plan
    reads: set[str] = field(default_factory=set, compare=False)

    @classmethod
    def of(cls, plan: Plan) -> "WatchedPlan":
        return cls(**{key.name: getattr(plan, key.name) for key in fields(Plan)}, unwatched=plan)

    def __getattribute__(self, name: str) -> Any:
        if name in _OF_THE_LENGTH:
            self.reads.add("the run's length or progress")
        return super().__getattribute__(name)
