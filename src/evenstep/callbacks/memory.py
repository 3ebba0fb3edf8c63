"""`callbacks=memory`."""

import resource
import sys

import torch

from evenstep.training import Context


class DeviceMemory:
    """Adds rank 0's peak memory to each row: the GPU's since the last row, and the process's."""

    def after_step(self, context: Context) -> None:
        if not context.plan.log.fires_at(context.step):
            return
        unit = 1 if sys.platform == "darwin" else 1024
        peaks = {"host": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}
        if context.device.type == "cuda":
            peaks["gpu_allocated"] = torch.cuda.max_memory_allocated(context.device)
            peaks["gpu_reserved"] = torch.cuda.max_memory_reserved(context.device)
            torch.cuda.reset_peak_memory_stats(context.device)
        context.log({f"perf/{name}_gib": round(size / 2**30, 3) for name, size in peaks.items()})
