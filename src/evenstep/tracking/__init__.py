"""Where a run's numbers go: its folder, the console, wandb and TensorBoard."""

from evenstep.tracking.logger import Logger, RunInfo
from evenstep.tracking.media import Media

__all__ = ["Logger", "Media", "RunInfo"]
