"""The loop, and what it calls: the learner, validation, checkpoints and stopping."""

from evenstep.training.task import Task

__all__ = ["Task"]
