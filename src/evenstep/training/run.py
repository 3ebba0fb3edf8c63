"""The parts of a run in training, and the state that a checkpoint holds of them."""

from dataclasses import dataclass, field
from typing import Any

import torch

from evenstep.clock.lr import Curve
from evenstep.clock.plan import Plan
from evenstep.distributed.ranks import Ranks
from evenstep.serialization import without_numpy
from evenstep.tracking.tracker import Tracker
from evenstep.training.batches import Batches
from evenstep.training.best import Best
from evenstep.training.checkpoints import Checkpoints
from evenstep.training.learner import Learner
from evenstep.training.loss_meter import Diverged
from evenstep.training.stopping import Stop
from evenstep.training.validation import Validation
from evenstep.training.watchdog import Watchdog


@dataclass
class Run:
    ranks: Ranks
    plan: Plan
    lr_curve: Curve
    learner: Learner
    batches: Batches
    validation: Validation | None
    best: Best
    checkpoints: Checkpoints
    tracker: Tracker
    stop: Stop
    watchdog: Watchdog
    fingerprint: dict[str, Any]  # of what defines the stream
    data: dict[str, Any] = field(default_factory=dict)  # what the files held, on rank 0
    step: int = 0
    validation_pending: bool = False  # this step's validation was interrupted, and is still to do

    def training_metrics(self) -> dict[str, float]:
        metrics = {
            "train/loss": self.learner.losses.take_mean(),
            "lr": self.learner.optimization.lr,
        }
        if self.learner.overflow is not None and self.learner.overflow.skipped:
            metrics["train/skipped_steps"] = self.learner.overflow.skipped
        return metrics | self.tracker.throughput.take(self.step, self.batches.take_seconds_waited())

    def validate(self) -> dict[str, float]:
        if self.validation is None:
            return {}
        self.learner.losses.read_back()
        self.validation_pending = True
        with self.tracker.throughput.paused(), self.learner.evaluating() as models:
            scores = self.validation.score(models, self._between_validation_batches)
        self.validation_pending = False
        return scores

    def _between_validation_batches(self) -> bool:
        self.watchdog.beat()
        return self.stop.is_requested()

    def is_new_best(self, scores: dict[str, float]) -> bool:
        if problem := self.best.problem_with(scores):
            self.tracker.console.info(f"Warning: step {self.step} cannot be best.pt: {problem}")
        return self.best.consider(self.step, scores)

    def check_state_is_loadable(self) -> None:
        """Refuses now what a save would refuse later, when more training would be lost."""
        with self.ranks.share_errors():
            if self.ranks.is_rank_zero:
                without_numpy(self.state_dict())

    def save(self, as_best: bool = False, as_last: bool = True) -> None:
        ranks = self.ranks
        self.learner.losses.read_back()
        # Infinite weights show in the loss only a step later, by when they would be saved.
        if not all(torch.isfinite(p).all() for p in self.learner.forward.parameters()):
            raise Diverged(self.step, "the weights are no longer finite")
        self.watchdog.saving = True
        with self.tracker.throughput.paused(), ranks.share_errors():
            if ranks.is_rank_zero:
                state = self.state_dict()
                self.tracker.flush(self.step, self.best.summary())
                # In this order, `last.pt` never refers to a `best.pt` that was not written.
                if as_best:
                    self.checkpoints.save_best(state)
                if as_last:
                    self.checkpoints.save_last(state)
                if not self.tracker.has_checkpoint:  # a resume refuses if it then finds none
                    self.tracker.has_checkpoint = True
                    self.tracker.flush(self.step, self.best.summary())
        self.watchdog.saving = False
        self.watchdog.beat()
        if as_last:
            self.stop.saved()

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "records": self.plan.ruler.records_after(self.step),
            "position": self.plan.ruler.positions(self.step + 1).start,
            "stream": self.fingerprint,
            "data": self.data,
            "bookmark": self.batches.loader.bookmark,
            "owes_validation": self.validation_pending,
            "best": self.best.state_dict(),
            "tracker": self.tracker.state_dict(),
            **self.learner.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.validation_pending = state["step"], state["owes_validation"]
        self.learner.load_state_dict(state)
        self.best.load_state_dict(state["best"])
        self.tracker.load_state_dict(state["tracker"])
        if state["bookmark"] is not None:
            self.batches.loader.bookmark = state["bookmark"]
