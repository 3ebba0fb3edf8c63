"""What a command declares."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

RUN = {"metavar": "RUN", "help": "a run's folder, or its mirror's URL"}
CHECKPOINT = {"help": "best (default, if there is one), last or a file's name"}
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


def switch(text: str) -> dict[str, Any]:
    return {"action": "store_true", "help": text}
