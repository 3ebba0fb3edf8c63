"""`callbacks=profiler`."""

import torch

from evenstep.errors import require_at_least
from evenstep.training import Context


class Profiler:
    """Records a few steps of rank 0 with `torch.profiler`.

    It writes a Chrome trace to the run's `profiler/` folder, and logs the costliest operators.

    Args:
        skip: How many steps to let pass after the start or a resume.
        steps: How many steps to record.
        with_stack: Whether to record Python's call stacks too.
    """

    def __init__(self, skip: int = 10, steps: int = 5, with_stack: bool = False) -> None:
        require_at_least("callbacks.profiler.skip", skip, 0)
        require_at_least("callbacks.profiler.steps", steps, 1)
        self.skip, self.steps, self.with_stack = skip, steps, with_stack
        self.profile: torch.profiler.profile | None = None

    def on_start(self, context: Context) -> None:
        latest = max(context.plan.total_steps - self.steps, context.step)  # for a short run
        self.first = min(context.step + self.skip, latest) + 1

    def before_step(self, context: Context) -> None:
        if context.step == self.first and context.rank == 0:
            self.profile = torch.profiler.profile(record_shapes=True, with_stack=self.with_stack)
            self.profile.start()

    def after_step(self, context: Context) -> None:
        if context.step == self.first + self.steps - 1:
            self.on_end(context)

    def on_end(self, context: Context) -> None:
        if (profile := self.profile) is None:
            return
        self.profile = None
        profile.stop()
        path = context.folder / "profiler" / f"steps-{self.first}-{context.step}.json"
        path.parent.mkdir(exist_ok=True)
        profile.export_chrome_trace(str(path))
        order = "self_cpu_time_total" if context.device.type == "cpu" else "self_device_time_total"
        context.log_text("profiler", profile.key_averages().table(sort_by=order, row_limit=20))
        print(f"The profiler's trace is in {path}. Perfetto or chrome://tracing opens it.")
