"""Imported once by the process that a sweep's jobs fork from, so that jobs start fast."""

import gc
import os
import signal

import numpy as np

import evenstep.sweeps.slots  # noqa: F401
from evenstep.imports import import_optimizers
from evenstep.loaders.kernel import gather
from evenstep.signals import STOP_SIGNALS, unless_nohup

# Nothing here may start CUDA, or no forked job could use it. With this, `is_available` does not.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import_optimizers()

# numba imports most of itself when it first runs a kernel.
_image, _zeros = np.zeros((1, 1, 1, 1), np.uint8), np.zeros((1, 3), np.int64)
gather(_image, _zeros[0], _zeros, np.zeros((2, 1), np.float32), _image.astype(np.float32))

# A signal to the whole process group must not end this server, which reports how jobs end.
for _number in unless_nohup(STOP_SIGNALS):
    signal.signal(_number, lambda *_: None)

gc.freeze()  # or each job's collector would walk, and so copy, all that is imported
