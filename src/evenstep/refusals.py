"""Refusals of what would make a number wrong. Each has a name, which `accept=[name]` waives."""

import os
from collections.abc import Iterable

from evenstep.errors import UserError

CHECKS = {
    "sums": "the task returns a mean where a sum is due",
    "packing": "a packed row does not give each document the loss that it has alone",
    "export": "the exported model does not score as the run's does",
    "records": "reading a record twice, or at a resume, gives other data",
    "splits": "a record is on both sides of a split",
    "trained_on": "a fork or `eval` would validate on records that the weights were trained on",
    "classes": "a split's classes are not the training set's",
    "files": "files that look like data would be left out, or matched by a guess",
    "bit_depth": "an image would be reduced to 8 bits",
    "answers": "an example would lose its whole answer",
    "task_weights": "weights that the task holds would be neither trained nor saved",
    "secrets": "the config spells out a password or a token",
    "best": "the best metric is not reported",
    "ranks": "which records a loss sees together would follow the number of ranks",
}
# A job sets it from `accept`. A variable reaches readers, their threads and spawned workers alike.
ACCEPTED = "EVENSTEP_ACCEPT"


class Refusal(UserError):
    """A check has failed."""


def accepting(names: Iterable[object] | None) -> dict[str, str]:
    """The environment in which these checks are waived."""
    return {ACCEPTED: ",".join(map(str, names or ()))}


def accepted() -> list[str]:
    return sorted(filter(None, os.environ.get(ACCEPTED, "").split(",")))


def refuse(check: str, message: str) -> None:
    """Raises, unless the user has waived the check. `message` gives the cause and the fix."""
    if check not in (names := accepted()):
        waiver = ",".join([*names, check])
        raise Refusal(f"{message}\nTo go on regardless: 'accept=[{waiver}]'")
