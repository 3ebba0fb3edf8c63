"""The engine. Imports point one way; `docs/architecture.md` has the map."""

from typing import TYPE_CHECKING, Any

from evenstep.errors import UserError

if TYPE_CHECKING:
    from evenstep.training.steps import Steps

__version__ = "0.1.0"
__all__ = ["Steps", "UserError"]


def __getattr__(name: str) -> Any:
    if name != "Steps":
        raise AttributeError(f"module 'evenstep' has no attribute {name!r}")
    from evenstep.training.steps import Steps  # only now, as `--help` must not wait for torch

    return Steps
