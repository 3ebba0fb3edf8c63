"""The parts of a run in training, and the state that a checkpoint holds of them."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from evenstep.clock import Plateau
from evenstep.clock.plan import Plan
from evenstep.containers import map_leaves
from evenstep.distributed.dtensors import is_dtensor
from evenstep.distributed.ranks import Crashed, Ranks
from evenstep.errors import SharedError
from evenstep.serialization import without_numpy
from evenstep.tracking.tracker import Tracker
from evenstep.training.batches import Batches
from evenstep.training.best import Best
from evenstep.training.context import Context
from evenstep.training.hooks import Hooks
from evenstep.training.learner import Learner
from evenstep.training.loss_meter import Diverged
from evenstep.training.modules import keeping_their_parts
from evenstep.training.saving import Saver
from evenstep.training.stopping import Stop
from evenstep.training.validation import Scores, Validation
from evenstep.training.watchdog import Watchdog


@dataclass
class Run:
    ranks: Ranks
    plan: Plan
    learner: Learner
    batches: Batches
    validations: list[Validation]
    best: Best
    saver: Saver
    tracker: Tracker
    stop: Stop
    watchdog: Watchdog
    hooks: Hooks
    context: Context
    fingerprint: dict[str, Any]  # of what defines the stream
    test: Callable[["Run"], Scores] | None = None  # the test pass at the end
    data: dict[str, Any] = field(default_factory=dict)  # what the files held, on rank 0
    step: int = 0
    next_log: int = 0
    validation_pending: bool = False  # this step's validation was interrupted, and is still to do
    stopped: bool = False  # by a hook
    should_prune: Callable[[int, float | None], bool] | None = None  # in a search, on rank 0
    pruned: bool = False
    check_sums: Callable[[dict[str, float]], None] | None = None  # on rank 0, of what was logged

    @property
    def ends_early(self) -> bool:
        return self.stopped or self.best.out_of_patience

    def start(self) -> None:
        self.context.step, self.next_log = self.step, self.plan.log.next_after(self.step - 1)
        if self.hooks.methods["before_optimizer_step"]:
            for phase in self.learner.phases:
                phase.before_optimizer_step = self._before_optimizer_step
        pending = dict(self.tracker.pending)
        with keeping_their_parts(self.learner.modules):
            self.hooks.start(self.context)
        if self.step:  # an unbroken run would not have logged here
            self.tracker.pending = pending

    def before_step(self, step: int) -> None:
        if step > self.next_log:
            self.next_log = self.plan.log.next_after(step - 1)
        if self.hooks.exist:
            self.context.step = step
            self.hooks.call("before_step", self.context)
            self.learner.follow_requires_grad()

    def after_step(self, step: int) -> None:
        self.step = step
        self.watchdog.beat()
        self.tracker.advance(step)
        if self.hooks.exist:
            self.hooks.call("after_step", self.context)
            self._agree_on_stop()
        if step == 1:  # most optimizers have state only now
            self.check_state_is_loadable()

    def end(self) -> None:
        self.wait_for_save()
        scores = {} if self.test is None else self._log_media(self.test(self))
        self.hooks.call("on_end", self.context)
        self.tracker.log(self.step, scores)

    def training_metrics(self) -> dict[str, float]:
        metrics = self.learner.take_metrics()
        return metrics | self.tracker.throughput.take(self.step, self.batches.take_seconds_waited())

    def validate(self) -> dict[str, float]:
        if not self.validations:
            return {}
        self.learner.read_back()
        self.validation_pending = True
        scores: dict[str, float] = {}
        with self._saving_on_failure(), self.tracker.throughput.paused():
            with self.learner.evaluating() as models:
                for validation in self.validations:
                    scores |= self._log_media(validation.score(models, self._between_batches))
                if self.hooks.methods["after_validation"]:
                    with self.ranks.share_errors(crashes=True):
                        self.hooks.call("after_validation", self.context, scores)
            if self.hooks.exist:  # what they logged may be the best metric, so all need rank 0's
                scores = self.ranks.broadcast(scores | self.tracker.pending)
                self._agree_on_stop()
            with self.ranks.share_errors():
                self.best.check_is_reported(scores)
                if self.check_sums is not None and self.step:
                    self.check_sums(self.tracker.state_dict()["last"] | scores)
        self.validation_pending = False
        return scores

    def _between_batches(self) -> bool:
        self.watchdog.beat()
        return self.stop.is_requested()

    def take_scores(self, scores: dict[str, float]) -> bool:
        """Returns whether they are the best so far."""
        if not math.isfinite(score := scores.get(self.best.metric, 0)):
            problem = f"{self.best.metric} is {score}."
            self.tracker.console.info(f"Warning: step {self.step} cannot be best.pt: {problem}")
        if isinstance(curve := self.learner.lr_curve, Plateau) and self.step > curve.warmup_steps:
            curve.follow([*curve.scores, scores.get(self.best.metric, math.nan)], self.best.mode)
        return self.best.consider(self.step, scores)

    def ask_pruner(self, scores: dict[str, float] | None) -> None:
        """With no scores, it asks what was decided at the latest validation."""
        if self.should_prune is not None:
            number = self.plan.validation.count_until(self.step)
            score = None if scores is None else scores.get(self.best.metric, math.nan)
            with self.ranks.share_errors():
                answer = self.should_prune(number, score)
            self.pruned = self.ranks.broadcast(answer)

    def check_state_is_loadable(self) -> None:
        """Refuses now what a save would refuse later, when more training would be lost."""
        with self.ranks.share_errors():
            if self.ranks.is_rank_zero or self.saver.is_sharded:
                without_numpy(map_leaves(self.state_dict(), is_dtensor, lambda _: None))

    def _before_optimizer_step(self, phase: str | None) -> None:
        self.context.phase = phase
        self.hooks.call("before_optimizer_step", self.context)
        self.context.phase = None

    def _agree_on_stop(self) -> None:
        self.stopped |= bool(self.ranks.all_reduce_max([self.context.wants_to_stop])[0])

    def _log_media(self, scores: Scores) -> dict[str, float]:
        for name, (kind, content) in scores.media.items():
            self.tracker.log_media(self.step, kind, name, content)
        return scores.numbers

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (SharedError, Crashed) as error:
            if self.step:
                self.save()
                self.wait_for_save()
                self.tracker.console.info(
                    f"Validation failed. Step {self.step} is saved; a resume validates it again."
                )
            if isinstance(error, Crashed):
                error.raise_on_its_rank(self.ranks)
            raise

    def save(self, as_best: bool = False, as_last: bool = True) -> None:
        """Starts a save, once the one before has ended."""
        self.learner.read_back()
        # Infinite weights show in the loss only a step later, by when they would be saved.
        if not self.learner.has_finite_weights():
            raise Diverged(self.step, "the weights are no longer finite")
        bookmark = self.batches.loader.bookmark
        if self.batches.loader.bookmark_is_per_rank:
            gathered = self.ranks.gather(bookmark)
            bookmark = {key: own for each in gathered for key, own in each.items()}
        with self.tracker.throughput.paused():
            self.wait_for_save()
            self.watchdog.saving = True
            state = partial(self.state_dict, bookmark=bookmark)
            self.saver.start(state, self.best.summary(), as_best, as_last)
            self.watchdog.saving = False
            if not self.saver.config.background:
                self.wait_for_save()
        self.watchdog.beat()
        if as_last:
            self.stop.saved()

    def wait_for_save(self) -> None:
        self.watchdog.saving = True
        with self.ranks.share_errors():
            self.saver.wait()
        self.watchdog.saving = False

    def state_dict(self, **replaced: Any) -> dict[str, Any]:
        curve = self.learner.lr_curve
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
            "callbacks": self.hooks.state_dict(),
            "stopped": self.stopped,
            "plateau": curve.scores if isinstance(curve, Plateau) else [],
            **self.learner.state_dict(),
            **replaced,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.validation_pending = state["step"], state["owes_validation"]
        self.learner.load_state_dict(state)
        self.best.load_state_dict(state["best"])
        self.tracker.load_state_dict(state["tracker"])
        self.hooks.load_state_dict(state["callbacks"])
        self.stopped, self.tracker.weights_hash = state["stopped"], state.get("weights_hash")
        if isinstance(curve := self.learner.lr_curve, Plateau):
            curve.follow(state["plateau"], self.best.mode)
        if state["bookmark"] is not None:
            self.batches.loader.bookmark = state["bookmark"]
