"""How many first steps a job has in common with each other job of its family, from the plans."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from evenstep.checks.records import carries_state_over_passes
from evenstep.clock import Cosine, Plan, Plateau
from evenstep.clock.lr import Curve
from evenstep.clock.plan import Event
from evenstep.config.experiment import Experiment
from evenstep.config.instantiate import target_of
from evenstep.config.lr_curve import make_curve
from evenstep.config.trees import Config, leaves
from evenstep.config.typecheck import parameters_of
from evenstep.errors import UserError
from evenstep.sources.kinds import length_of

_LEAST_SHARE = 0.02  # of the shorter job. Less is not worth a save and a wait
_Step = tuple[float, float | None, bool, bool, bool]


def common_steps(experiment: Experiment) -> tuple[dict[str, int], list[str]]:
    """By folder, for the jobs with which it can share. And notes on why there are no more."""
    if doubt := _doubt(experiment):
        return {}, [doubt]
    job, common, notes = experiment.factory.job, {}, []
    own = _Course.of(experiment, experiment.settings.schedule.length, job.config["lr"])
    for member in job.family:
        with suppress(UserError):  # that job says so itself
            if member["folder"] != job.folder:
                other = _Course.of(experiment, member["length"], member["lr"])
                steps, note = own.compare(other)
                shorter = min(own.plan.total_steps, other.plan.total_steps)
                if steps > max(1, _LEAST_SHARE * shorter):
                    common[member["folder"]] = steps
                notes += [note] if note else []
    return common, list(dict.fromkeys(notes))


@dataclass(frozen=True)
class _Course:
    """All that a job's length and curve decide."""

    plan: Plan
    curve: Curve
    warmup: object  # as the config has it
    keep: Event

    @classmethod
    def of(cls, experiment: Experiment, length: str, lr: Config) -> "_Course":
        settings = experiment.settings
        plan = experiment.factory.plan(length_of(experiment.splits.train), length)
        lr = experiment.factory.with_facts({"lr": lr})["lr"]
        curve = make_curve(lr, plan, settings.optimizer["lr"])
        return cls(plan, curve, lr.get("warmup"), settings.checkpoint.keep_event(plan))

    def compare(self, other: "_Course") -> tuple[int, str | None]:
        """The steps in common, and a note if a duration in % ends them."""
        if isinstance(self.curve, Plateau) or isinstance(other.curve, Plateau):
            return 0, "lr=plateau follows the scores, so no plan says its rates"
        done = 0
        for ours, theirs in zip(self._steps(), other._steps(), strict=False):
            if ours != theirs:
                return done, self._share_in_the_way(done + 1, ours, theirs)
            done += 1
        return done, None

    def _steps(self) -> Iterator[_Step]:
        """Without the last, at which a job always validates."""
        plan = self.plan
        for step in range(1, plan.total_steps):
            rate, momentum = float(self.curve(step)), getattr(self.curve, "momentum", None)
            events = plan.validation, plan.log, self.keep
            yield (rate, momentum, *(event.fires_at(step) for event in events))  # type: ignore[misc]

    def _share_in_the_way(self, step: int, ours: _Step, theirs: _Step) -> str | None:
        durations = []
        # A cosine's rates differ from the end of the warm-up anyway.
        if ours[0] != theirs[0] and not isinstance(self.curve, Cosine):
            if step <= getattr(self.curve, "warmup_steps", 0):
                durations.append(f"lr.warmup={self.warmup}")
        events = self.plan.validation, self.plan.log, self.keep
        durations += [
            str(e.every) for e, a, b in zip(events, ours[2:], theirs[2:], strict=True) if a != b
        ]
        return next((_in_percent(text) for text in durations if text.endswith("%")), None)


def _in_percent(duration: str) -> str:
    return f"{duration} is another number of steps in each job. Write it in batches"


def _doubt(experiment: Experiment) -> str | None:
    """What speaks against sharing, and would not show in training."""
    if str(patience := experiment.settings.best.patience).endswith("%"):
        return _in_percent(f"best.patience={patience}")
    if carries_state_over_passes(experiment.splits.train):
        return "dataset.train keeps state from one pass to the next"
    # It may read the plan in a worker, where that goes unnoticed.
    targets = [name for at, name in leaves(experiment.config["augment"]) if at[-1] == "_target_"]
    for name in targets:
        arguments = parameters_of(target_of({"_target_": name}, "augment")) or ()
        if "plan" in arguments and not name.startswith("evenstep."):
            return f"the augmentation {name} takes the plan"
    return None
