"""The callbacks that ship. `conf/callbacks/` has a file for each."""

from evenstep.callbacks.freeze import Freeze
from evenstep.callbacks.memory import DeviceMemory
from evenstep.callbacks.profiler import Profiler
from evenstep.callbacks.samples import Samples

__all__ = ["DeviceMemory", "Freeze", "Profiler", "Samples"]
