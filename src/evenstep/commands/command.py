"""What a command declares."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evenstep.errors import UserError

RUN = {"metavar": "RUN", "help": "a run's folder, or its mirror's URL"}
WEIGHTS = {"choices": ["model", "ema"], "help": "default: those that best.metric is of"}


@dataclass(frozen=True)
class Command:
    # Gets the parsed options and the remaining arguments, and returns the exit status.
    run: Callable[[argparse.Namespace, list[str]], int]
    usage: str
    summary: str
    options: dict[str, dict[str, Any]] = field(default_factory=dict)  # for `add_argument`
    runs_under_torchrun: bool = False

    @property
    def takes_overrides(self) -> bool:
        return "overrides" in self.usage


def output_file(text: str) -> Path:
    """The value of `--out`."""
    path = Path(text).expanduser().absolute()
    if path.is_dir() or not path.parent.is_dir():
        raise UserError(f"--out {text} must name a file in a folder that exists.")
    return path


def checkpoint_name(text: str) -> str:
    """A file's path becomes absolute, since a run's code works in the run's own directory."""
    path = Path(text).expanduser()
    return str(path.absolute()) if path.suffix and path.is_file() else text


CHECKPOINT = {
    "type": checkpoint_name,
    "help": "best (default, if there is one), last, another of its names, or a file of weights",
}


def switch(text: str) -> dict[str, Any]:
    return {"action": "store_true", "help": text}
