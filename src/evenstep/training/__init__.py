"""The trainer and its step, and what they call: tasks, hooks, optimizers and validation."""

from evenstep.training.context import Context
from evenstep.training.hooks import Callback
from evenstep.training.outputs import Sum
from evenstep.training.step import Step
from evenstep.training.task import Task, WholeBatchTask, from_mean

__all__ = ["Callback", "Context", "Step", "Sum", "Task", "WholeBatchTask", "from_mean"]
