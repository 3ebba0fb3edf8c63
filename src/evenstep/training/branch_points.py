"""The steps at which other jobs of a sweep go on from this one, and whether they still may.

They may as long as the job has done nothing that another length or curve would have changed, and
its checkpoint holds all of its state.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evenstep.checkpoints.files import Checkpoints
from evenstep.clock.watched import WatchedPlan
from evenstep.distributed.ranks import Ranks
from evenstep.storage import link
from evenstep.tracking.handover import Handover
from evenstep.training.context import Context
from evenstep.training.unsaved_state import NewHooks, UnsavedState

SHARED, SHARED_BEST = "shared-step", "shared-best-step"  # followed by the branch point's step


@dataclass(kw_only=True)
class BranchPoints:
    """Every rank must call each of its methods."""

    steps: dict[str, int]  # by the folder of each job that is waiting for one
    digest: str  # of this job
    notes: list[str]  # on what is not shared, and why
    plan: WatchedPlan
    owners: list[Any]  # the model, and the objects with hooks that have no state_dict
    ranks: Ranks
    folder: Path
    may_share: bool = True
    _first_step: int | None = field(default=None, init=False)
    _unsaved: UnsavedState | None = field(default=None, init=False)
    _new_hooks: NewHooks = field(default_factory=NewHooks, init=False)

    @property
    def shared_as(self) -> str | None:
        return self.digest if self.may_share and self.steps else None

    def watching_the_start(self) -> AbstractContextManager[Any]:
        """Around `on_start`, once the modules are placed and restored."""
        if not self.steps:
            return nullcontext()
        self._unsaved = UnsavedState(self.owners, ignored=Context)
        return self._new_hooks

    def is_due(self, step: int) -> bool:
        return step in self.steps.values()

    def check(self) -> None:
        """Before each save, so that a resume knows of a doubt too."""
        if not (self.may_share and self.steps):
            return
        doubts = [f"the code or an augmentation reads {what}" for what in sorted(self.plan.reads)]
        if name := self._unsaved and self._unsaved.first_changed():
            doubts.append(f"{name} changes, and no state_dict saves it")
        if self._new_hooks.found:
            doubts.append("on_start puts hooks on tensors, whose state no checkpoint holds")
        if doubts := [doubt for of_rank in self.ranks.all_gather(doubts) for doubt in of_rank]:
            self.may_share = False
            self.notes.append(doubts[0])

    def offer(self, step: int, wait_for_save: Callable[[], None]) -> None:
        """At the start, and after each step and its save."""
        if self._first_step is None:
            self._first_step = step
        elif step == self._first_step + 1:  # most doubts show by now, and then no job need wait
            self.check()
        elif not self.is_due(step) and (self.may_share or not self.steps):
            return
        if self.is_due(step) and self.may_share:
            wait_for_save()
        with self.ranks.share_errors():
            if self.ranks.is_rank_zero and self.is_due(step) and self.may_share:
                self._keep(step)
            self.steps = {job: at for job, at in self.steps.items() if at > step and self.may_share}
            if self.ranks.is_rank_zero:
                Handover(list(self.steps), self.notes).write(self.folder)

    def _keep(self, step: int) -> None:
        checkpoints = Checkpoints(self.folder)
        if checkpoints.best.exists():
            link(checkpoints.best, checkpoints.folder / f"{SHARED_BEST}-{step}.pt")
        checkpoints.preserve_last(f"{SHARED}-{step}.pt")
