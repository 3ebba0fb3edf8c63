"""Refuses to validate weights on records that they were trained on.

A holdout sees to that itself, by the marks in `trained_on.npz`. This is for where marks cannot
tell: the run trained on everything, is older than they are, or knew its records only by index.
"""

from typing import Any

from evenstep.config import identity
from evenstep.config.factory import Factory
from evenstep.config.saved import SavedRun
from evenstep.refusals import refuse
from evenstep.sources.contents import Contents, changes
from evenstep.sources.holdout import HOLDOUT_KEYS

_HOLDOUT = tuple(f"dataset.{key}" for key in HOLDOUT_KEYS)
_SOURCE = ("dataset.train", "dataset.root", "dataset.name", "dataset.subset", "dataset.file")


def check_unseen(factory: Factory, saved: SavedRun, state: dict[str, Any], data: Contents) -> None:
    """`state` is a checkpoint of the run `saved`, and `data` says what today's data holds."""
    then, carved = _under("training ", state["data"]), factory.splits.carved
    if carved is None:
        val, earlier_val = (_under("validation ", each) for each in (data, state["data"]))
        if (
            then
            and val
            and not changes(then, val)
            and (not earlier_val or changes(earlier_val, val))
        ):
            refuse(
                "trained_on",
                f"dataset.val is the data that {saved.folder} was trained on.\nGive other data.",
            )
        return
    keys = saved.differences(factory.job)
    is_edited = bool(changes(then, _under("training ", data)))
    if saved.folder.trained_on.exists() and not (carved.by_index and is_edited):
        return
    if identity.touches(keys, _SOURCE) and (is_edited or not then):
        return  # other data
    size = state["stream"]["dataset size"]
    if is_edited or identity.touches(keys, _HOLDOUT) or size != len(factory.splits.train):
        cause = "the data has changed" if is_edited else "the holdout has changed"
        refuse(
            "trained_on",
            f"{cause} since {saved.folder} was saved, so the records that are held out now may be "
            "some that it was trained on.\nPut it back, or give other data as dataset.val, with "
            "dataset.val_fraction=0.",
        )


def _under(prefix: str, contents: Contents) -> Contents:
    return {k.removeprefix(prefix): v for k, v in contents.items() if k.startswith(prefix)}
