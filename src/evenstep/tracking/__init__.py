"""Where a run's numbers go: its folder, the console, wandb and TensorBoard."""

from evenstep.tracking.logger import Logger, RunInfo

__all__ = ["Logger", "RunInfo"]
