"""The trainer: what it is made of, its loop, and the state that a checkpoint holds of it.

Every rank must call each of its methods, since most of them run collectives.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch

from evenstep.checkpoints.files import Roles
from evenstep.checkpoints.only_trained import completed
from evenstep.checkpoints.restoring import for_this_rank
from evenstep.checkpoints.saving import Saver
from evenstep.checkpoints.state import Checkpoint
from evenstep.clock import Plan, Plateau
from evenstep.clock.lr import Curve
from evenstep.clock.plan import Event
from evenstep.clock.watched import WatchedPlan
from evenstep.containers import map_leaves
from evenstep.distributed.buffers import sync_buffers
from evenstep.distributed.ranks import Crashed
from evenstep.distributed.strategy import Strategy
from evenstep.dtensors import is_dtensor, local
from evenstep.errors import SharedError
from evenstep.interfaces import original
from evenstep.loaders.base import Loaded
from evenstep.modules.modes import Modes
from evenstep.modules.roots import buffer_names, by_checkpoint_key, forbid_new_parameters
from evenstep.serialization import without_numpy
from evenstep.tracking.run_folder import Status
from evenstep.tracking.tracker import Tracker
from evenstep.training.batches import Batches
from evenstep.training.best import Best
from evenstep.training.branch_points import BranchPoints
from evenstep.training.context import Context, Data
from evenstep.training.ema import load_weights, make_ema, models_to_score
from evenstep.training.hooks import Hooks
from evenstep.training.loss_meter import Diverged
from evenstep.training.optimization import Optimization
from evenstep.training.param_groups import Grouping
from evenstep.training.step import Step, StepBatch, TrainStep, take_step
from evenstep.training.step_config import StepConfig
from evenstep.training.stopping import Stop
from evenstep.training.task import MAIN, Task, TaskForward
from evenstep.training.validation import Scores, Validation, ValidationInterrupted
from evenstep.training.watchdog import Watchdog


@dataclass(kw_only=True)
class Trainer:
    """The strategy must have placed the modules, and they must be in their modes for training."""

    config: StepConfig
    plan: Plan
    watched_plan: WatchedPlan  # for the hooks
    keep: Event  # `checkpoint.keep_every`
    lr_curve: Curve
    batches: Batches
    task: Task
    modes: Modes  # which holds the model, and a task that is a module
    grouping: Grouping
    optimizations: dict[str, Optimization]
    strategy: Strategy
    spare_batch: Callable[[], Loaded]
    train_step: TrainStep | None
    hooks: Hooks
    validations: list[Validation]
    best: Best
    saver: Saver
    tracker: Tracker
    stop: Stop
    watchdog: Watchdog
    folder: Path
    data: Data
    fingerprints: dict[str, Any]  # `stream` and `data`, by which a resume knows its records
    test: Callable[[], Scores] | None = None  # the test pass at the end
    should_prune: Callable[[int, float | None], bool] | None = None  # in a search, on rank 0
    check_sums: Callable[[dict[str, float]], None] | None = None  # on rank 0, of what was logged
    branch_points: BranchPoints | None = None  # where other jobs of a sweep go on from this one

    step: int = field(default=0, init=False)  # how many are done
    next_log: int = field(default=0, init=False)
    validation_pending: bool = field(default=False, init=False)  # it was interrupted
    stopped: bool = field(default=False, init=False)  # by a hook

    def __post_init__(self) -> None:
        config, strategy = self.config, self.strategy
        self.ranks = strategy.ranks
        self.modules = by_checkpoint_key(self.modes.roots)
        self.model = self.modules["model"]
        self.forward = TaskForward(self.model, self.task, config.find_unused_parameters)
        self.phases = [self._make_step(name) for name in self.forward.phases or [None]]
        self.ema = make_ema(self.model, config.ema_decay, strategy)
        if config.compile:
            # Whether a shape is compiled as dynamic would depend on those that a rank met before.
            dynamic, mode = False if config.exact else None, config.safe_compile_mode
            self.forward.model = torch.compile(self.model, mode=mode, dynamic=dynamic)  # type: ignore[assignment]
        self.context = Context(
            plan=self.watched_plan,
            model=self.model,
            task=original(self.task),
            optimizers={name: each.optimizer for name, each in self.optimizations.items()},
            ema=self.ema,
            in_eval_mode=self.in_eval_mode,
            ranks=self.ranks,
            tracker=self.tracker,
            folder=self.folder,
            data=self.data,
        )
        self._trainable = self._trainable_now()

    def _make_step(self, phase: str | None) -> Step:
        has_hook = bool(self.hooks.methods["before_optimizer_step"])
        names = list(self.optimizations) if phase is None else [phase]
        return Step(
            phase=phase,
            every=1 if phase is None else self.grouping.specs[phase].every,
            forward=self.forward,
            optimizations=[self.optimizations[name] for name in names],
            strategy=self.strategy,
            spare_batch=self.spare_batch,
            config=self.config,
            train_step=self.train_step,
            before_optimizer_step=self._before_optimizer_step if has_hook else None,
        )

    # The loop

    def train(self) -> Status:
        """From `step` until the plan's end, early stopping, or a request to stop."""
        try:
            self.start()
            if self.step == 0:
                self.tracker.log(0, self.validate() if self.plan.validates_first else {})
            if self._is_pruned(None):  # it was killed as it was being pruned
                return "pruned"
            if self.validation_pending and (status := self._validate_log_and_save()):
                return status
            self._offer_to_other_jobs()
            self.batches.start(self.step)
            for step in self.plan.steps(self.step):
                if self.ends_early:
                    break
                self.before_step(step)
                self.update(self.batches.of_step(step, self.next_log))
                self.after_step(step)
                if status := self._validate_log_and_save():
                    return status
        except ValidationInterrupted:  # the resume validates this step again
            self.save()
            return "interrupted"
        self.wait_for_save()
        scores = {} if self.test is None else self._log_media(self.test())
        self.hooks.call("on_end", self.context)
        self.tracker.log(self.step, scores)
        return "finished"

    def start(self) -> None:
        self.context.step = self.step
        self.next_log = self.plan.log.next_after(self.step - 1)
        watching = self.branch_points.watching_the_start() if self.branch_points else nullcontext()
        pending = dict(self.tracker.pending)
        with forbid_new_parameters(self.modules), watching:
            self.hooks.start(self.context)
        if self.step:  # an unbroken run would not have logged here
            self.tracker.pending = pending

    def before_step(self, step: int) -> None:
        if step > self.next_log:
            self.next_log = self.plan.log.next_after(step - 1)
        if self.hooks.exist:
            self.context.step = step
            self.hooks.call("before_step", self.context)
            self._follow_requires_grad()

    def update(self, batch: StepBatch) -> None:
        skips = self.config.skips(batch.number)
        take_step(batch, self.lr_curve, self.optimizations.values(), self.phases, self.ema, skips)

    def after_step(self, step: int) -> None:
        self.step = step
        self.watchdog.beat()
        self.tracker.advance(step)
        if self.hooks.exist:
            self.hooks.call("after_step", self.context)
            self._agree_on_stop()
        if step == 1:  # most optimizers have state only now
            self.check_state_is_loadable()

    def _validate_log_and_save(self) -> Status | None:
        """As the plan says for this step. Returns a status if the run stops before its end."""
        plan, step = self.plan, self.step
        validates = self.validation_pending or self.stopped or plan.validation.fires_at(step)
        scores = self.validate() if validates else {}
        is_best = bool(scores) and self.take_scores(scores)
        ends = step == plan.total_steps or self.ends_early
        is_pruned = bool(scores) and not ends and self._is_pruned(scores)
        if ends or step == self.next_log:
            metrics = self.take_metrics()
            metrics |= self.tracker.throughput.take(step, self.batches.take_seconds_waited())
            self.tracker.log(step, metrics | scores)
        else:
            self.tracker.log(step, scores)

        # The next save raises the error of one that has failed in the background.
        self.stop.vote(step, now=bool(scores), save=self.saver.has_failed)
        stops = self.stop.agreed or is_pruned
        is_kept = self.keep.reaches_a_multiple_at(step)
        is_shared = self.branch_points is not None and self.branch_points.is_due(step)
        is_due = ends or stops or self.stop.save_is_due or plan.checkpoint.fires_at(step)
        roles = Roles(best=is_best, last=is_due or is_kept or is_shared, kept=is_kept)
        if any(roles):
            self.save(roles)
        self._offer_to_other_jobs()
        if stops and not ends:
            return "pruned" if is_pruned else "interrupted"
        return None

    def _offer_to_other_jobs(self) -> None:
        if self.branch_points is not None and not self.ends_early:
            self.branch_points.offer(self.step, self.wait_for_save)

    @property
    def ends_early(self) -> bool:
        return self.stopped or self.best.out_of_patience

    def take_metrics(self) -> dict[str, float]:
        self.read_losses_back()
        metrics = {k: v for phase in self.phases for k, v in phase.take_metrics().items()}
        for name, optimization in self.optimizations.items():
            metrics["lr" if name == MAIN else f"lr/{name}"] = optimization.lr
        return metrics

    def read_losses_back(self) -> None:
        for phase in self.phases:
            phase.losses.read_back()
        self.log_losses()

    def log_losses(self) -> None:
        """Those that have been read back. It runs no collective."""
        self.tracker.log_losses([phase.losses.take_history() for phase in self.phases])

    @property
    def loss_names(self) -> list[str]:
        return [f"{phase.prefix}/loss" for phase in self.phases]

    # Hooks

    def _before_optimizer_step(self, phase: str | None) -> None:
        self.context.phase = phase
        self.hooks.call("before_optimizer_step", self.context)
        self.context.phase = None

    def _agree_on_stop(self) -> None:
        self.stopped |= bool(self.ranks.all_reduce_max([self.context.wants_to_stop])[0])

    def _trainable_now(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self.grouping.names]

    def _follow_requires_grad(self) -> None:
        """Brings the optimizers and the reducers up to date with what is frozen now."""
        optimizations = self.optimizations.values()
        now = self._trainable_now()
        if now == self._trainable and not any(each.has_new_groups for each in optimizations):
            return
        self._trainable = now
        groups = [group for each in optimizations for group in each.optimizer.param_groups]
        taken = {parameter for group in groups for parameter in group["params"]}
        for optimization in optimizations:
            optimization.add_unfrozen(taken)
        self.forward.zero_grad()
        for phase in self.phases:
            phase.update_parameters()

    # Validation

    def validate(self) -> dict[str, float]:
        if not self.validations:
            return {}
        self.read_losses_back()
        self.validation_pending = True
        scores: dict[str, float] = {}
        with self._saving_on_failure(), self.tracker.throughput.paused():
            sync_buffers(self.forward, self.ranks)
            models = models_to_score(self.model, self.ema)
            # A save's thread needs the process group, which `metrics` hides.
            if self.strategy.is_sharded:
                self.saver.join()
            with self.in_eval_mode():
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
                    self.check_sums(self.tracker.last | scores)
        self.validation_pending = False
        return scores

    def take_scores(self, scores: dict[str, float]) -> bool:
        """Returns whether they are the best so far."""
        if not math.isfinite(score := scores.get(self.best.metric, 0)):
            problem = f"{self.best.metric} is {score}."
            self.tracker.console.info(f"Warning: step {self.step} cannot be best.pt: {problem}")
        if isinstance(curve := self.lr_curve, Plateau) and self.step > curve.warmup_steps:
            curve.follow([*curve.scores, scores.get(self.best.metric, math.nan)], self.best.mode)
        return self.best.consider(self.step, scores)

    @contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        with self._with_scored_weights(), self.modes.evaluating(), self.strategy.unsharded():
            yield

    @contextmanager
    def _with_scored_weights(self) -> Iterator[None]:
        with ExitStack() as stack:
            for optimization in self.optimizations.values():
                stack.enter_context(optimization.evaluating())
            yield

    def _between_batches(self) -> bool:
        self.watchdog.beat()
        return self.stop.is_requested()

    def _log_media(self, scores: Scores) -> dict[str, float]:
        for name, (kind, content) in scores.media.items():
            self.tracker.log_media(self.step, kind, name, content)
        return scores.numbers

    def _is_pruned(self, scores: dict[str, float] | None) -> bool:
        """With no scores, it asks what was decided at the latest validation."""
        if self.should_prune is None:
            return False
        score = None if scores is None else scores.get(self.best.metric, math.nan)
        with self.ranks.share_errors():
            answer = self.should_prune(self.plan.validation.count_until(self.step), score)
        return self.ranks.broadcast(answer)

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

    # Checkpoints

    def save(self, roles: Roles = Roles()) -> None:  # noqa: B008 (a tuple)
        """Starts a save, once the one before has ended."""
        self.read_losses_back()
        # Infinite weights show in the loss only a step later, by when they would be saved.
        if not self._has_finite_weights():
            raise Diverged(self.step, "the weights are no longer finite")
        bookmark = self.batches.loader.bookmark
        if self.batches.loader.bookmark_is_per_rank:
            gathered = self.ranks.gather(bookmark)
            bookmark = {key: place for of_rank in gathered for key, place in of_rank.items()}
        if self.branch_points is not None:
            self.branch_points.check()
        with self.tracker.throughput.paused():
            self.wait_for_save()
            with self.watchdog.saving():
                state = partial(self.state_dict, bookmark=bookmark)
                self.saver.start(state, self.best.summary(), roles)
            if not self.saver.config.background:
                self.wait_for_save()
        self.watchdog.beat()
        if roles.last:
            self.stop.saved()

    def wait_for_save(self) -> None:
        with self.watchdog.saving(), self.ranks.share_errors():
            self.saver.wait()

    def _has_finite_weights(self) -> bool:
        """A sum is much quicker to find, and is finite only if they are."""
        weights = [local(parameter).detach() for parameter in self.forward.parameters()]
        is_finite = all(each.sum().isfinite() or each.isfinite().all() for each in weights)
        return not self.ranks.all_reduce_max([not is_finite])[0]

    def check_state_is_loadable(self) -> None:
        """Refuses now what a save would refuse later, when more training would be lost."""
        with self.ranks.share_errors():
            if self.ranks.is_rank_zero or self.strategy.is_sharded:
                without_numpy(map_leaves(self.state_dict(), is_dtensor, lambda _: None))

    def state_dict(self, bookmark: Any = None) -> Checkpoint:
        """`bookmark` is that of all ranks, where each has its own."""
        ruler, optimizations = self.plan.ruler, self.optimizations
        with self._with_scored_weights():
            weights = {name: module.state_dict() for name, module in self.modules.items()}
            if any(each.modes for each in optimizations.values()):  # they will change back
                weights = copy.deepcopy(weights)
        optimizers = {name: each.state_dict() for name, each in optimizations.items()}
        phases = {step.phase: step.state_dict() for step in self.phases}
        return {
            "step": self.step,
            "records": ruler.records_after(self.step),
            "position": ruler.positions(self.step + 1).start,
            "stream": self.fingerprints["stream"],
            "data": self.fingerprints["data"],
            "bookmark": bookmark or self.batches.loader.bookmark,
            "owes_validation": self.validation_pending,
            "stopped": self.stopped,
            "shared_as": self.branch_points.shared_as if self.branch_points else None,
            "model": weights["model"],
            "task": weights.get("task"),
            "ema": None if self.ema is None else self.ema.state_dict(),
            "buffers": {name: buffer_names(module) for name, module in self.modules.items()},
            "frozen": [names[0] for p, names in self.grouping.names.items() if not p.requires_grad],
            "in_eval": self.modes.names_in_eval(),
            **optimizers.pop(MAIN, {"optimizer": None}),
            **phases.pop(None, {}),
            "optimizers": optimizers,
            "phases": phases,
            "best": self.best.state_dict(),
            "plateau": self.lr_curve.scores if isinstance(self.lr_curve, Plateau) else [],
            "tracker": self.tracker.state_dict(),
            "callbacks": self.hooks.state_dict(),
        }

    def restore(self, saved: Mapping[str, Any] | None, path: Path | None = None) -> None:
        """From rank 0's state, and the file that holds it. A fork's may lack keys and weights."""
        fresh: dict[str, Any] = dict(self.state_dict())
        state = for_this_rank(saved, path, self.ranks, self.modes.roots, self.grouping.old_layout)
        for key in state.pop("partial", ()):
            weights = copy.copy(fresh[key])  # which keeps the modules' versions
            weights.update(state[key])
            state[key] = weights
        try:
            self._load(cast(Checkpoint, completed(fresh | state, self.modules)))
        except (RuntimeError, ValueError, AttributeError) as error:
            raise SharedError(f"the checkpoint does not fit the model: {error}") from error

    def _load(self, state: Checkpoint) -> None:
        self.step = state["step"]
        self.validation_pending = state["owes_validation"]
        self.stopped = state["stopped"]
        if state["in_eval"] is not None:  # first, for layers that merge weights in eval()
            self.modes.restore(state["in_eval"])
        load_weights(state, self.modules, self.ema)
        for name, optimization in self.optimizations.items():
            optimization.load_state_dict(state if name == MAIN else state["optimizers"][name])
        for step in self.phases:
            step.load_state_dict(state if step.phase is None else state["phases"][step.phase])
        if state["frozen"] is not None:
            frozen = set(state["frozen"])
            for parameter, names in self.grouping.names.items():
                parameter.requires_grad = names[0] not in frozen
        in_optimizers = sum(len(each.parameters) for each in self.optimizations.values())
        if in_optimizers != sum(len(step.parameters) for step in self.phases):
            self._trainable = []  # they have grown, so the reducers must be made again
        self._follow_requires_grad()
        self.best.load_state_dict(state["best"])
        self.tracker.load_state_dict(state["tracker"], state.get("weights_hash"))
        self.hooks.load_state_dict(state["callbacks"])
        if isinstance(self.lr_curve, Plateau):
            self.lr_curve.follow(state["plateau"], self.best.mode)
        if state["bookmark"] is not None:
            self.batches.loader.bookmark = state["bookmark"]
