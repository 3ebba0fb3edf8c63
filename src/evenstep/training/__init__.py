"""The loop, and what it calls: the learner, hooks, validation, checkpoints and stopping."""

from evenstep.training.context import Context
from evenstep.training.hooks import Callback
from evenstep.training.outputs import Sum
from evenstep.training.task import Task, from_mean

__all__ = ["Callback", "Context", "Sum", "Task", "from_mean"]
