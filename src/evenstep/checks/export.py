"""An export is the model that was scored: it is loaded as its users would, and compared."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from evenstep.augment import Augment
from evenstep.config.factory import Factory
from evenstep.config.trial import Trial
from evenstep.errors import UserError
from evenstep.refusals import accepted, refuse
from evenstep.training import Task
from evenstep.training.task import can_evaluate

_RECORDS = 4


class ExportCheck:
    def __init__(self, factory: Factory, augment: Augment, task: Task, model: nn.Module) -> None:
        """It scores the run's model at once, since saving may change it."""
        self.factory, self.task = factory, task
        self.batch: Any = None
        self.expected: dict[str, torch.Tensor] = {}
        is_full = all(each.dtype == torch.float32 for each in model.parameters())
        self.tolerance = 1e-3 if is_full else 3e-2
        try:
            dataset = next(iter(factory.splits.validated.values()), factory.splits.train)
            size = min(_RECORDS, factory.settings.micro_batch_size or factory.settings.batch_size)
            self.batch = factory.first_batch(dataset, augment, size)
        except UserError as error:
            cause = str(error).partition("\n")[0]
            print(f"Note: The export is not compared with the run's model, since {cause}")
            return
        if can_evaluate(task) and "export" not in accepted():
            with suppress(Exception):  # the task may need its hooks, or a GPU
                self.expected = self._outputs(model)

    def compare(self, call: str, load: Callable[[], nn.Module]) -> None:
        if not self.expected:
            return
        found = self._outputs(load())
        for name, expected in self.expected.items():
            scale = self.tolerance * float(expected.abs().max()) + 1e-6
            if not torch.allclose(found[name], expected, self.tolerance, scale, equal_nan=True):
                refuse(
                    "export",
                    f"after {call}, the exported model's {name} on some validation records is "
                    f"{found[name].mean():.6g}, and the run's is {expected.mean():.6g}. Nothing "
                    "was written.\nIf the model draws a tensor that its state_dict lacks, "
                    "register it as a persistent buffer. evenstep.load(RUN) gives the run's model.",
                )

    def _outputs(self, model: nn.Module) -> dict[str, torch.Tensor]:
        """Counts are left out, since rounding may flip a prediction."""
        outputs = Trial(self.factory, model, self.task).evaluate(self.batch, autocasts=False)
        tensors = {k: v for k, v in (outputs or {}).items() if isinstance(v, torch.Tensor | float)}
        numbers = {name: torch.as_tensor(each) for name, each in tensors.items()}
        return {k: v.double() for k, v in numbers.items() if v.is_floating_point() and v.numel()}
