"""The engine. Imports point one way; `docs/architecture.md` has the map."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from evenstep import user_code
from evenstep.errors import UserError

if TYPE_CHECKING:
    from evenstep.runs.notebook import build, load
    from evenstep.training.own_loop import Steps

__version__ = "0.3.0"
__all__ = ["Steps", "UserError", "build", "load"]

if user_code.COPY in os.environ:  # a rank, a worker or a cluster's job, which must run that code
    user_code.watch_imports()

# Imported on first use, since `--help` must not wait for torch.
_HOMES = {"Steps": "training.own_loop", "build": "runs.notebook", "load": "runs.notebook"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'evenstep' has no attribute {name!r}")
    return getattr(import_module(f"evenstep.{_HOMES[name]}"), name)
