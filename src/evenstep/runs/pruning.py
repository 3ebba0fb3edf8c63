"""A search's trial asks Optuna, after each validation, whether it is worth going on."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from evenstep.config.instantiate import instantiate
from evenstep.errors import UserError, nearest

STUDY = "evenstep"
_PRUNERS = {
    "successive_halving": ("SuccessiveHalvingPruner", {"min_resource": 1, "reduction_factor": 3}),
    "hyperband": ("HyperbandPruner", {}),
    "median": ("MedianPruner", {}),
}


def make_pruner(choice: str | dict[str, Any] | None) -> Any:
    from optuna import pruners

    if choice is None:
        return pruners.NopPruner()
    if isinstance(choice, str):
        if choice not in _PRUNERS:
            raise UserError(f"search.pruner={choice} is unknown. {nearest(choice, _PRUNERS)}")
        name, arguments = _PRUNERS[choice]
        return getattr(pruners, name)(**arguments)
    if not isinstance(pruner := instantiate(choice, "search.pruner"), pruners.BasePruner):
        raise UserError("search.pruner needs a _target_ such as optuna.pruners.MedianPruner.")
    return pruner


def study_storage(sweep: Path) -> Any:
    from optuna.storages import JournalStorage, journal

    return JournalStorage(journal.JournalFileBackend(str(sweep / "study.log")))


def pruning_check(sweep: Path, number: int, pruner: Any) -> Callable[[int, float | None], bool]:
    """The function takes the number of a validation, and its score, or None to report none."""
    import optuna

    storage = study_storage(sweep)
    study = optuna.load_study(study_name=STUDY, storage=storage, pruner=make_pruner(pruner))
    study_id = storage.get_study_id_from_name(STUDY)
    trial = optuna.Trial(study, storage.get_trial_id_from_study_id_trial_number(study_id, number))

    def should_prune(validation: int, score: float | None) -> bool:
        # The study keeps the verdict, since a pruner that is asked twice may change its mind.
        if score is not None and trial.user_attrs.get("pruned_at") != validation:
            with warnings.catch_warnings():  # after a kill, a validation may come a second time
                warnings.filterwarnings("ignore", ".*already reported")
                trial.report(score, validation)
            if trial.should_prune():
                trial.set_user_attr("pruned_at", validation)
        return trial.user_attrs.get("pruned_at") == validation

    return should_prune
