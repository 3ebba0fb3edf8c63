"""Whether a held-out validation set is still the one that a checkpoint was not trained on."""

from typing import Any

from evenstep.experiment.factory import Factory
from evenstep.samplers import Sequential
from evenstep.sources.contents import changes, contents_of_splits
from evenstep.sources.fingerprint import fingerprint


def holdout_has_moved(factory: Factory, state: dict[str, Any]) -> str | None:
    """Any edit to the training set's records draws the split anew. Returns a sentence if so."""
    config = factory.settings.dataset
    if not (config.val_fraction or config.folds):
        return None
    then = state["stream"] | state["data"]
    now = fingerprint(factory.splits.train, Sequential(1)) | contents_of_splits(factory.splits)
    if not (changed := [key for key in changes(then, now) if not key.startswith(_OTHER)]):
        return None
    return (
        f"the data is not what the checkpoint was trained on (in its {changed[0]}), and "
        f"dataset.{config.key} draws the validation set from it anew. That set may hold records "
        "that were trained on."
    )


_OTHER = ("order", "extra_val.")
