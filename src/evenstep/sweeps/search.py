"""`search=optuna`: a sweep in which Optuna picks each job's values."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from evenstep.config import identity
from evenstep.config.compose import compose
from evenstep.config.factory import Factory
from evenstep.config.identity import NOT_IN_A_SEARCH
from evenstep.config.job import EXIT_STATUS, Job, Outcome
from evenstep.config.request import Request, key_of
from evenstep.config.saved import SavedRun
from evenstep.config.settings import Settings
from evenstep.config.snapshot import from_snapshot
from evenstep.config.sweep_syntax import Interval, swept_values
from evenstep.distributed.ranks import Ranks
from evenstep.errors import UserError, missing_extra
from evenstep.launch.callbacks import sweep_callbacks
from evenstep.migrate import is_migrated
from evenstep.rng import derive_one
from evenstep.runs.pruning import STUDY, make_pruner, study_storage
from evenstep.runs.resume import check_finished_data, listed_differences
from evenstep.sources.kinds import length_of
from evenstep.sweeps.jobs import check_all, finish_sweep
from evenstep.sweeps.slots import Slots, record_failure
from evenstep.tracking.run_folder import RunFolder
from evenstep.training.best import Best
from evenstep.training.task import can_evaluate

try:
    import optuna
except ImportError as error:
    raise missing_extra("search=optuna", "optuna") from error


def run_search(request: Request, settings: Settings) -> int:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with from_snapshot(request) as copied:
        return _Search(copied, settings).run()


class _Search:
    def __init__(self, request: Request, settings: Settings) -> None:
        assert settings.search is not None
        self.trials, self.seed = settings.search.trials, settings.search.seed
        self.prunes = settings.search.pruner is not None
        self.pruner = make_pruner(settings.search.pruner)
        swept = [each for each in request.overrides if key_of(each) in request.varied]
        fixed = [each for each in request.overrides if each not in swept]
        given = set(map(key_of, fixed))
        swept = swept or [f"{k}={v}" for k, v in settings.search.space.items() if k not in given]
        if not swept:
            raise UserError("search.space is empty. Add a range: 'optimizer.lr=interval(0.01,0.5)'")
        self.space = {each.partition("=")[0]: _distribution(each) for each in swept}
        self.request = replace(request, overrides=fixed, varied=list(map(key_of, swept)))
        self.open_trials: dict[str, list[int]] = {}  # by folder: a search may pick values twice

    def run(self) -> int:
        lowest = {
            key: getattr(d, "choices", [getattr(d, "low", 0)])[0] for key, d in self.space.items()
        }
        check_all([sample := self._job(lowest)])
        folder = Path(str(sample.sweep))
        with RunFolder(folder).locked(), sweep_callbacks(sample):
            self.study = self._open_study(folder, sample)
            unfinished = [t for t in self.study.trials if not t.state.is_finished()]
            left = self.trials - len(self.study.trials)
            print(f"{self.trials} trial(s) in {RunFolder(folder)}", flush=True)
            with Slots([sample], max(1, len(unfinished) + left)) as slots:
                for trial in [*unfinished, *[None] * left]:
                    while not slots.has_room_for(sample):
                        self._tell(*slots.wait())
                    if not slots.stopped:
                        self._start(trial or self._ask(), slots)
                while slots.busy:
                    self._tell(*slots.wait())
            return self._finish(folder)

    def _open_study(self, folder: Path, sample: Job) -> optuna.Study:
        metric, mode = _objective(sample)
        print(f"The search {mode}imizes {metric}.")
        if self.prunes and metric == "train/loss":
            raise UserError("search.pruner needs validation scores. Set dataset.val_fraction=0.1.")
        study = optuna.create_study(
            storage=study_storage(folder),
            study_name=STUDY,
            pruner=self.pruner,
            direction=f"{mode}imize",
            load_if_exists=True,
        )
        if study.direction.name.lower() != f"{mode}imize":
            raise UserError(
                f"{folder} holds a search that goes the other way.\nUse another hydra.sweep.dir: "
                f"this one {mode}imizes {metric}."
            )
        own = self.request.without(*NOT_IN_A_SEARCH).overrides
        definition = [*sorted(own), *(f"{key} in {each}" for key, each in self.space.items())]
        if (stored := study.user_attrs.get("definition", definition)) != definition:
            raise UserError(
                f"{folder} holds another search: {'; '.join(stored)}\nUse another hydra.sweep.dir."
            )
        self._check_earlier_trials(folder, sample)
        study.set_user_attr("definition", definition)
        study.set_user_attr("format", 1)
        return study

    def _check_earlier_trials(self, folder: Path, sample: Job) -> None:
        """Their scores steer the search, so they must be of the same data and split."""
        if (first := min(folder.glob("*/run.json"), default=None)) is None:
            return
        saved = SavedRun.open(first.parent)
        changed = identity.without(
            saved.differences(sample), (*self.space, *identity.FREE_AT_RESUME)
        )
        if is_migrated(saved.metadata) and identity.touches(
            changed, ("dataset", "augment", "best")
        ):
            raise UserError(
                f"{folder} holds a search of an earlier release, whose trials were other "
                f"experiments:\n{listed_differences(changed)}\nUse another hydra.sweep.dir."
            )
        if not identity.touches(changed | dict.fromkeys(self.space, (0, 1)), ("dataset",)):
            with sample.in_workdir(), closing(Factory(sample, Ranks())) as factory:
                check_finished_data(factory, saved.folder)

    def _ask(self) -> optuna.Trial:
        # A sampler for each trial, so that a resumed search does not repeat its first draws.
        seed = derive_one(self.seed, len(self.study.trials)) % 2**32
        self.study.sampler = optuna.samplers.TPESampler(seed=seed)
        return self.study.ask(self.space)

    def _start(self, trial: optuna.Trial, slots: Slots) -> None:
        if trial.params.keys() != self.space.keys():  # killed while it was being asked for
            self.study.tell(trial.number, state=optuna.trial.TrialState.FAIL)
            return
        job = replace(self._job(trial.params), trial=trial.number if self.prunes else None)
        self.open_trials.setdefault(job.folder, []).append(trial.number)
        if len(self.open_trials[job.folder]) > 1:
            return
        if RunFolder(Path(job.folder)).read_summary().get("status") == "pruned":
            self._tell(job, Outcome("pruned"))
            return
        try:
            check_all([job])
        except UserError as error:
            cause = str(error).splitlines()[0]
            print(f"Trial {trial.number} failed {cause}", flush=True)
            record_failure(job, outcome := Outcome("failed", error=cause))
            self._tell(job, outcome)
            return
        while not slots.has_room_for(job):
            self._tell(*slots.wait())
        slots.start(job)

    def _tell(self, job: Job, outcome: Outcome) -> None:
        for number in self.open_trials.pop(job.folder):
            if outcome.status == "finished" and outcome.objective is not None:
                self.study.tell(number, outcome.objective)
            elif outcome.status == "pruned":
                self.study.tell(number, state=optuna.trial.TrialState.PRUNED)
            elif outcome.status != "interrupted":
                self.study.tell(number, state=optuna.trial.TrialState.FAIL)

    def _job(self, values: dict[str, Any]) -> Job:
        return compose(self.request.plus(*_overrides(values)))[0]

    def _finish(self, folder: Path) -> int:
        ended = [trial for trial in self.study.trials if trial.state.is_finished()]
        # A search is meant to try values that fail, so they count as done.
        status = finish_sweep(folder, self.request, ["finished"] * len(ended), self.trials)
        if not any(trial.state == optuna.trial.TrialState.COMPLETE for trial in ended):
            return status or EXIT_STATUS["failed"]
        best = self.study.best_trial
        equals = sum(each.value == best.value and each.state == best.state for each in ended) - 1
        tie = f" (tied with {equals} more)" if equals else ""
        print(f"Best trial: {best.value:.4f} with {' '.join(_overrides(best.params))}{tie}")
        return status


def _objective(job: Job) -> tuple[str, str]:
    """The metric that the trials return, and its direction."""
    with job.in_workdir():
        factory = Factory(job, Ranks())
        task = factory.task()
        if not (factory.splits.validated and can_evaluate(task)):
            return "train/loss", "min"
        best = Best(factory.settings.best, task, factory.plan(length_of(factory.splits.train)))
    return best.metric, best.mode


def _overrides(values: dict[str, Any]) -> list[str]:
    return [f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in values.items()]


def _distribution(text: str) -> optuna.distributions.BaseDistribution:
    values, kinds = swept_values(text), optuna.distributions
    if isinstance(values, range):
        return kinds.IntDistribution(min(values), max(values), step=abs(values.step))
    if not isinstance(values, Interval):
        return kinds.CategoricalDistribution(values)
    is_whole = isinstance(values.low, int) and isinstance(values.high, int)
    kind: Any = kinds.IntDistribution if is_whole else kinds.FloatDistribution
    try:
        return kind(values.low, values.high, log=values.is_log)
    except ValueError as error:
        raise UserError(f"{text} is not a range that can be searched: {error}") from error
